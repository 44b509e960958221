//! A report as its readers take it. A later release may have written it, so the text is kept whole,
//! only the fields that a reader needs are parsed, and words such as actions stay text.

use std::ops::Deref;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{BadRecord, json};
use crate::domain::labels::Labels;
use crate::domain::report::{Mode, Report};
use crate::domain::units::{Timestamp, Tokens};

#[derive(Debug, Clone)]
pub struct ReceivedReport {
    json: String,
    fields: ReportFields,
}

#[derive(Debug, Clone, Deserialize)]
pub struct ReportFields {
    pub report_id: String,
    pub sequence: u32,
    pub timestamp: Timestamp,
    pub cause: String,
    pub agent_id: String,
    pub session_id: Option<String>,
    pub agent_name: Option<String>,
    pub parent_agent_id: Option<String>,
    pub labels: Labels,
    pub policy: PolicyFields,
    pub health_score: f64,
    pub status: String,
    pub limiting_signal: Option<String>,
    pub model: ModelFields,
    pub context: ContextFields,
    pub recommendations: Vec<Advice>,
    pub compaction: Option<IgnoredAny>,
    pub result: Option<ResultFields>,
    pub session: Option<IgnoredAny>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct PolicyFields {
    pub name: String,
    pub mode: String,
    pub revision: String,
}

#[derive(Debug, Clone, Deserialize)]
pub struct ModelFields {
    pub name: Option<String>,
    pub context_window: Tokens,
}

#[derive(Debug, Clone, Deserialize)]
pub struct ContextFields {
    pub tokens: Tokens,
    pub projected_tokens: Tokens,
    pub generation: u32,
}

#[derive(Debug, Clone, Deserialize)]
pub struct Advice {
    pub id: String,
    pub action: String,
    pub signal: String,
    pub priority: String,
    pub trigger: bool,
    pub attempt: u32,
    pub expires_at: Timestamp,
    pub reason: String,
    pub chunks_left_out: Option<u32>,
}

#[derive(Debug, Clone, Deserialize)]
pub struct ResultFields {
    pub recommendation_id: String,
    pub result: String,
}

impl ReceivedReport {
    pub fn from_json(bytes: &[u8]) -> Result<Self, BadRecord> {
        // Queries look for keys as we print them, and a command is promised one line.
        let is_spaced = bytes.contains(&b'\n') || memchr::memmem::find(bytes, b"\": ").is_some();
        if is_spaced {
            return Self::from_value(&json::parse::<Value>(bytes)?);
        }
        let text = simdutf8::basic::from_utf8(bytes)
            .map_err(|_| BadRecord::new("not valid JSON: the text isn't UTF-8"))?;
        Self::from_text(text.trim_ascii().to_owned())
    }

    /// For the JSON that a datum in any Avro schema was turned into.
    pub(super) fn from_avro(mut report: Value) -> Result<Self, BadRecord> {
        // Avro must write a null where our JSON leaves the field out.
        let leave_out = |record: &mut Value, names: &[&str]| {
            if let Value::Object(fields) = record {
                fields.retain(|name, value| !(value.is_null() && names.contains(&name.as_str())));
            }
        };
        leave_out(&mut report, &["error", "compaction", "result", "session"]);
        for advice in report.get_mut("recommendations").and_then(Value::as_array_mut).into_iter().flatten() {
            leave_out(
                advice,
                &["target_tokens", "evict", "chunk_ids", "tool", "chunks_left_out", "estimated_saving_usd"],
            );
        }
        Self::from_value(&report)
    }

    fn from_value(report: &impl Serialize) -> Result<Self, BadRecord> {
        Self::from_text(json::print(report))
    }

    /// Reading the fields also checks the rest of the text.
    fn from_text(json: String) -> Result<Self, BadRecord> {
        Ok(Self { fields: json::parse(json.as_bytes())?, json })
    }

    pub fn json(&self) -> &str {
        &self.json
    }

    /// The same report with only the recommendation at `position`, marked as a trigger.
    pub fn with_only(&self, position: usize) -> Result<Self, BadRecord> {
        let mut report: Map<String, Value> = json::parse(self.json().as_bytes())?;
        let advice = report.get_mut("recommendations").and_then(|all| all.get_mut(position)?.as_object_mut());
        let mut advice = std::mem::take(advice.ok_or_else(|| BadRecord::new("expected a recommendation"))?);
        advice.insert("trigger".into(), true.into());
        report.insert("recommendations".into(), vec![Value::Object(advice)].into());
        Self::from_value(&report)
    }
}

impl ReportFields {
    /// Each with its position among the recommendations.
    pub fn triggers(&self) -> impl Iterator<Item = (usize, &Advice)> {
        self.recommendations.iter().enumerate().filter(|(_, advice)| advice.trigger)
    }

    /// A mode that we don't know gives no leave to act.
    pub fn is_enforced(&self) -> bool {
        self.policy.mode == Mode::Enforce.as_str()
    }
}

impl From<&Report> for ReceivedReport {
    fn from(report: &Report) -> Self {
        Self::from_value(report).expect("our own reports have these fields")
    }
}

impl Deref for ReceivedReport {
    type Target = ReportFields;

    fn deref(&self) -> &ReportFields {
        &self.fields
    }
}

impl Serialize for ReceivedReport {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.json).map_err(serde::ser::Error::custom)?.serialize(to)
    }
}

impl<'de> Deserialize<'de> for ReceivedReport {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::from_json(Box::<RawValue>::deserialize(from)?.get().as_bytes())
            .map_err(serde::de::Error::custom)
    }
}
