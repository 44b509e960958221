//! Writes a workload to a topic, as agents' own producers would.

use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Settings};
use crate::workload::{Encoding, Workload};

#[derive(clap::Args)]
pub struct Fill {
    pub topic: String,
    #[command(flatten)]
    pub workload: Workload,
    #[arg(long, default_value = "avro")]
    encoding: Encoding,
    /// Events a second [default: as fast as possible]
    #[arg(long)]
    pub rate: Option<u32>,
}

pub struct Encoded {
    pub key: String,
    value: Vec<u8>,
    pub is_a_call: bool,
    text_bytes: usize,
}

impl Fill {
    pub fn run(&self, cluster: &Cluster) -> Result<Value> {
        let (mut calls, mut bytes, mut text_bytes) = (0, 0, 0);
        self.send(cluster, self.encoded(), |event| {
            calls += usize::from(event.is_a_call);
            bytes += event.value.len();
            text_bytes += event.text_bytes;
        })?;
        Ok(
            json!({ "events": self.workload.events, "calls": calls, "bytes": bytes, "text_bytes": text_bytes }),
        )
    }

    pub fn encoded(&self) -> impl Iterator<Item = Encoded> {
        self.workload.events().map(|event| Encoded {
            key: event.text("agent_id").to_owned(),
            value: event.encode(self.encoding),
            is_a_call: event.text("type") == "llm_call",
            text_bytes: ["arguments", "result", "text", "description"]
                .map(|name| event.text(name).len())
                .iter()
                .sum(),
        })
    }

    /// Calls `sending` just before each event is handed to the producer.
    pub fn send(
        &self,
        cluster: &Cluster,
        events: impl IntoIterator<Item = Encoded>,
        mut sending: impl FnMut(&Encoded),
    ) -> Result<()> {
        // A backlog has the same batches however fast this machine makes it. Live traffic has the default wait.
        let batching: Settings = match self.rate {
            Some(_) => &[],
            None => &[("linger.ms", "2000"), ("batch.size", "65536")],
        };
        let (writer, start) = (cluster.writer(batching)?, Instant::now());
        for (number, event) in events.into_iter().enumerate() {
            if let Some(rate) = self.rate {
                let due = Duration::from_millis(number as u64 * 1000 / u64::from(rate));
                std::thread::sleep(due.saturating_sub(start.elapsed()));
            }
            sending(&event);
            writer.send(BaseRecord::to(&self.topic).key(event.key.as_bytes()).payload(&event.value[..]))?;
        }
        writer.flush()
    }
}
