use std::io::{Write, stdout};

use anyhow::{Context as _, Result};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::Format;
use super::timeline::printable;
use crate::config::Config;
use crate::kafka::dead_letter::{CAUSE, CUT_FROM, OFFSET, PARTITION, TEXT_LEFT_OUT, TOPIC};
use crate::kafka::{Cluster, DeadLetter, DeadLetterReader, MetadataClient};

/// List the records that couldn't be used, or send them again
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rotwatch dead-letters list")]
pub struct DeadLetters {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each one's origin and cause. As JSON, its contents too
    #[command(after_help = "Example:\n  rotwatch dead-letters list --format json")]
    List,
    /// Send back, unchanged, all that haven't been sent back before
    #[command(after_help = "Example, after raising a limit:\n  rotwatch dead-letters resend")]
    Resend,
}

impl DeadLetters {
    pub fn run(self, config: &Config, format: Format) -> Result<()> {
        let cluster = Cluster::new(&config.kafka)
            .context("dead letters need kafka.brokers; standalone, the sender is told")?;
        // A wrong password or certificate is named here, where reading would only time out.
        MetadataClient::new(&cluster)?.brokers()?;
        let (letters, mut out) = (DeadLetterReader::open(cluster)?, stdout().lock());
        match (self.action, format) {
            (Action::List, Format::Json) => letters.each(|letter| Ok(writeln!(out, "{}", as_json(&letter))?)),
            (Action::List, Format::Text) => {
                let mut count = 0;
                letters.each(|letter| {
                    count += 1;
                    Ok(writeln!(out, "{}", describe(&letter, letter.header(CAUSE)))?)
                })?;
                Ok(writeln!(out, "Dead letters: {count}")?)
            }
            (Action::Resend, _) => {
                let sent = letters.resend(|letter, why| eprintln!("not sent: {}", describe(letter, why)))?;
                let summary = if format == Format::Json {
                    json!({"sent": sent}).to_string()
                } else {
                    format!("Sent again: {sent}")
                };
                Ok(writeln!(out, "{summary}")?)
            }
        }
    }
}

fn describe(letter: &DeadLetter, remark: &str) -> String {
    let [topic, partition, offset] = [TOPIC, PARTITION, OFFSET].map(|name| letter.header(name));
    let resent = if letter.resent { " (resent)" } else { "" };
    printable(&format!("{topic} partition {partition} offset {offset}{resent}: {remark}"))
}

fn as_json(letter: &DeadLetter) -> Value {
    let number = |name| letter.header(name).parse::<i64>().ok();
    let value = letter.record.value.as_deref().unwrap_or_default();
    let text = str::from_utf8(value).ok();
    json!({
        "topic": letter.header(TOPIC),
        "partition": number(PARTITION),
        "offset": number(OFFSET),
        "cause": letter.header(CAUSE),
        "resent": letter.resent,
        "cut_from": number(CUT_FROM),
        "text_left_out": letter.headers.contains_key(TEXT_LEFT_OUT),
        "key": letter.record.key.as_deref().map(String::from_utf8_lossy),
        "value": text,
        "value_base64": text.is_none().then(|| STANDARD.encode(value)),
    })
}
