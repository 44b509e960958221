//! Compares the peer's reports with rotwatch's, to show that it does the work that it claims.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{Hash, Hasher};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::report::{Report, hash, parse};

/// The names of fields are taken from this many reports of each topic.
const SAMPLED: usize = 2000;

#[derive(clap::Args)]
pub struct Compare {
    ours: String,
    theirs: String,
}

/// The fields that both compute.
#[derive(Deserialize, Hash)]
struct Computed<'a> {
    #[serde(borrow)]
    context: Context<'a>,
    window: Window,
    #[serde(borrow)]
    capacity: Capacity<'a>,
    cost: Cost,
}

#[derive(Deserialize)]
struct Cost {
    session_usd: Option<f64>,
}

impl Hash for Cost {
    /// Each prints a number in its own way, and reading it may change the last bit.
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.session_usd.map(|dollars| (dollars * 1e9).round() as i64).hash(hasher);
    }
}

#[derive(Deserialize, Hash)]
struct Context<'a> {
    tokens: u64,
    projected_tokens: u64,
    generation: u32,
    last_call_id: Option<&'a str>,
    #[serde(borrow)]
    tokens_by_kind: BTreeMap<&'a str, u64>,
}

#[derive(Deserialize, Hash)]
struct Window {
    llm_calls: u32,
    tool_calls: u32,
    tool_errors: u32,
    tokens_added: u64,
}

#[derive(Deserialize, Hash)]
struct Capacity<'a> {
    score: u8,
    retrieval_accuracy: &'a str,
    middle_content_risk: &'a str,
    hallucination_risk: &'a str,
    tool_call_burden: &'a str,
    session_length_risk: &'a str,
}

#[derive(Default)]
struct Summary {
    /// A hash of what each report computes, by the report's id.
    computed: HashMap<u64, u64>,
    /// The paths of the fields that every sampled report has.
    fields: Option<BTreeSet<String>>,
    bytes: usize,
}

impl Compare {
    pub fn run(&self, cluster: &Cluster) -> Result<Value> {
        let (ours, theirs) = (summarize(cluster, &self.ours)?, summarize(cluster, &self.theirs)?);
        let alike = ours.computed.iter().filter(|(id, hashed)| theirs.computed.get(id) == Some(hashed));
        let fields = [ours.fields, theirs.fields].map(Option::unwrap_or_default);
        Ok(json!({
            "agreement": alike.count() as f64 / ours.computed.len() as f64,
            "bytes_ratio": theirs.bytes as f64 / ours.bytes as f64,
            "missing_fields": Vec::from_iter(fields[0].difference(&fields[1])),
        }))
    }
}

fn summarize(cluster: &Cluster, topic: &str) -> Result<Summary> {
    let mut summary = Summary::default();
    cluster.read_all(topic, |record| {
        summary.computed.insert(Report::read(record)?.id(), hash(parse::<Computed>(record)?));
        summary.bytes += record.payload_len();
        if summary.computed.len() <= SAMPLED {
            let own = BTreeSet::from_iter(paths(&parse(record)?));
            summary.fields.get_or_insert_with(|| own.clone()).retain(|path| own.contains(path));
        }
        Ok(())
    })?;
    Ok(summary)
}

fn paths(value: &Value) -> Vec<String> {
    let fields = value.as_object().into_iter().flatten();
    let with_inner = fields.flat_map(|(name, value)| {
        paths(value).into_iter().map(move |inner| format!("{name}.{inner}")).chain([name.clone()])
    });
    with_inner.collect()
}
