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
    /// Show each one's origin and cause. As JSON, its contents too, read from its origin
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
            (Action::List, Format::Json) => letters.each(|letter| {
                let original = letters.original(&letter)?;
                let value = original.as_ref().map(|record| record.value.as_deref().unwrap_or_default());
                Ok(writeln!(out, "{}", as_json(&letter, value))?)
            }),
            (Action::List, Format::Text) => {
                let mut count = 0;
                letters.each(|letter| {
                    count += 1;
                    let is_gone = !letter.resent && letters.original(&letter)?.is_none();
                    let remark = if is_gone {
                        " (retention has removed its origin, so it can't be resent)"
                    } else {
                        ""
                    };
                    Ok(writeln!(out, "{}{remark}", describe(&letter, letter.header(CAUSE)))?)
                })?;
                Ok(writeln!(out, "Dead letters: {count}")?)
            }
            (Action::Resend, _) => {
                let sent = letters
                    .resend(&config.otlp, |letter, why| eprintln!("not sent: {}", describe(letter, why)))?;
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

/// `value` is None if the origin is gone.
fn as_json(letter: &DeadLetter, value: Option<&[u8]>) -> Value {
    let number = |name| letter.header(name).parse::<i64>().ok();
    let text = value.and_then(|value| str::from_utf8(value).ok());
    json!({
        "topic": letter.header(TOPIC),
        "partition": number(PARTITION),
        "offset": number(OFFSET),
        "cause": letter.header(CAUSE),
        "resent": letter.resent,
        "cut_from": number(CUT_FROM),
        "text_left_out": letter.headers.contains_key(TEXT_LEFT_OUT),
        "origin_gone": value.is_none(),
        "key": letter.record.key.as_deref().map(String::from_utf8_lossy),
        "value": text,
        "value_base64": value.filter(|_| text.is_none()).map(|value| STANDARD.encode(value)),
    })
}
