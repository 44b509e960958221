//! Counts what a contender committed.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Count {
    topic: String,
    /// Also read each record as a report in JSON
    #[arg(long)]
    reports: bool,
}

impl Count {
    pub fn run(&self, cluster: &Cluster) -> Result<Value> {
        let (mut records, mut bytes, mut calls, mut repeats, mut seen) = (0, 0, 0, 0, HashSet::new());
        cluster.read_all(&self.topic, |record| {
            records += 1;
            bytes += record.key_len() + record.payload_len();
            if self.reports {
                let report = Report::read(record)?;
                calls += u64::from(report.is_of_a_call());
                repeats += u64::from(!seen.insert(report.id()));
            }
            Ok(())
        })?;
        Ok(json!({ "records": records, "bytes": bytes, "calls": calls, "repeats": repeats }))
    }
}
