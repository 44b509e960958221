use std::collections::{BTreeMap, HashSet};
use std::process::Command;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

use super::{Daemon, eventually, rotwatch, run};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Topics and a database of one test's own, on the real servers.
#[derive(Clone)]
pub struct Deployment {
    pub brokers: String,
    pub clickhouse: String,
    /// The Kafka prefix, and the database.
    pub name: String,
}

#[derive(Debug)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
    pub headers: BTreeMap<String, String>,
}

impl Record {
    pub fn json(&self) -> Value {
        serde_json::from_slice(self.value.as_ref().unwrap()).unwrap()
    }
}

impl Deployment {
    pub const PARTITIONS: i32 = 4;

    pub fn new() -> Self {
        let setting =
            |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} isn't set: run scripts/test"));
        Self::on(setting("ROTWATCH_KAFKA__BROKERS"), setting("ROTWATCH_CLICKHOUSE__URL"))
    }

    pub fn on(brokers: String, clickhouse: String) -> Self {
        Self { brokers, clickhouse, name: format!("test{:08x}", fastrand::u32(..)) }
    }

    /// The binary, set up for this deployment.
    pub fn rotwatch(&self, subcommand: &str) -> Command {
        let mut command = rotwatch();
        command.arg(subcommand).envs([
            ("ROTWATCH_KAFKA__BROKERS", &self.brokers),
            ("ROTWATCH_KAFKA__PREFIX", &self.name),
            ("ROTWATCH_KAFKA__PARTITIONS", &Self::PARTITIONS.to_string()),
            ("ROTWATCH_CLICKHOUSE__URL", &self.clickhouse),
            ("ROTWATCH_CLICKHOUSE__DATABASE", &self.name),
        ]);
        command
    }

    pub fn serve(&self) -> Daemon {
        Daemon::spawn(&mut self.rotwatch("serve"))
    }

    pub fn send(&self, events: &str) {
        run(self.rotwatch("send").arg("-"), events).ok();
    }

    pub fn topic(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name)
    }

    pub fn client(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        config
    }

    pub fn admin<T>(
        &self,
        act: impl AsyncFnOnce(&AdminClient<DefaultClientContext>, &AdminOptions) -> T,
    ) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(act(
            &self.client().create().unwrap(),
            &AdminOptions::new().operation_timeout(Some(TIMEOUT)),
        ))
    }

    pub fn create_topic(&self, suffix: &str, partitions: i32, settings: &[(&str, &str)]) {
        let name = self.topic(suffix);
        let topic = NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(&name, partitions, TopicReplication::Fixed(1))
        };
        self.admin(async |admin, options| admin.create_topics([&topic], options).await)
            .unwrap()
            .remove(0)
            .unwrap();
    }

    /// Writes records as a client with librdkafka's own partitioner would.
    pub fn produce<'a>(&self, suffix: &str, records: impl IntoIterator<Item = (Option<&'a str>, &'a [u8])>) {
        let mut config = self.client();
        config
            .set("message.max.bytes", "50000000")
            .set("compression.type", "zstd")
            .set("enable.idempotence", "true");
        let (producer, topic): (BaseProducer, _) = (config.create().unwrap(), self.topic(suffix));
        for (key, value) in records {
            producer.send(BaseRecord::<str, _> { key, ..BaseRecord::to(&topic).payload(value) }).unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
    }

    /// Calls `take` with each committed record that the topic has now.
    pub fn scan(&self, suffix: &str, mut take: impl FnMut(Record)) {
        let mut config = self.client();
        config.set("group.id", self.topic("reader")).set("enable.auto.commit", "false");
        config
            .set("enable.partition.eof", "true")
            .set("fetch.wait.max.ms", "10")
            .set("fetch.queue.backoff.ms", "10");
        let (consumer, topic): (BaseConsumer, _) = (config.create().unwrap(), self.topic(suffix));
        let partitions =
            consumer.fetch_metadata(Some(&topic), TIMEOUT).unwrap().topics()[0].partitions().len();
        let mut unfinished = HashSet::<i32>::from_iter(0..partitions as i32);
        let mut assignment = TopicPartitionList::new();
        unfinished
            .iter()
            .for_each(|id| assignment.add_partition_offset(&topic, *id, Offset::Beginning).unwrap());
        consumer.assign(&assignment).unwrap();
        while !unfinished.is_empty() {
            match consumer.poll(TIMEOUT).expect("the broker answers") {
                Err(KafkaError::PartitionEOF(partition)) => _ = unfinished.remove(&partition),
                Err(error) => eprintln!("while reading {topic}: {error}"),
                Ok(message) => {
                    let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
                    let text = |bytes: Option<&[u8]>| {
                        String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned()
                    };
                    take(Record {
                        partition: message.partition(),
                        offset: message.offset(),
                        key: message.key().unwrap_or_default().to_vec(),
                        value: message.payload().map(<[u8]>::to_vec),
                        headers: headers.map(|header| (header.key.to_owned(), text(header.value))).collect(),
                    });
                }
            }
        }
    }

    pub fn records(&self, suffix: &str) -> Vec<Record> {
        let mut records = Vec::new();
        self.scan(suffix, |record| records.push(record));
        records
    }

    /// Waits until the topic has at least `count` records.
    #[track_caller]
    pub fn await_records(&self, suffix: &str, count: usize) -> Vec<Record> {
        eventually(&format!("{count} {suffix}"), || {
            Some(self.records(suffix)).filter(|records| records.len() >= count)
        })
    }

    #[track_caller]
    pub fn await_reports(&self, count: usize) -> Vec<Value> {
        self.await_records("reports", count).iter().map(Record::json).collect()
    }

    /// The lines of a query's answer, or its error.
    pub fn try_sql(&self, query: &str) -> Result<Vec<String>, String> {
        let url = format!("{}/?database={}&default_format=TSVRaw", self.clickhouse, self.name);
        let response = reqwest::blocking::Client::new().post(url).body(query.to_owned()).send().unwrap();
        let (ok, text) = (response.status().is_success(), response.text().unwrap());
        if ok { Ok(text.lines().map(str::to_owned).collect()) } else { Err(text) }
    }

    #[track_caller]
    pub fn sql(&self, query: &str) -> Vec<String> {
        self.try_sql(query).unwrap()
    }

    /// Waits until the `reports` view has at least `count` rows, and the insert that brought them has also
    /// reached the other views.
    #[track_caller]
    pub fn await_history(&self, count: usize) -> Vec<Value> {
        let rows = || self.try_sql("SELECT report FROM reports").ok().filter(|rows| rows.len() >= count);
        let rows = eventually("history", rows);
        let inserts = "SELECT 1 FROM system.processes WHERE query_kind = 'Insert' AND current_database = currentDatabase()";
        eventually("the insert to end", || self.sql(inserts).is_empty().then_some(()));
        rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect()
    }
}
