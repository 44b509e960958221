//! The parts of `scripts/bench` that speak to Kafka. Each prints what it found as JSON.

mod cluster;
mod compare;
mod count;
mod fill;
mod floor;
mod latency;
mod proxy;
mod report;
mod spans;
mod workload;

use std::io::{BufWriter, Write};

use anyhow::Result;
use clap::Parser;

use cluster::Cluster;
use workload::{Encoding, Workload};

/// rotwatch's own, so that the floor is no slower for its allocator.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[derive(Parser)]
enum Command {
    /// Print a workload as JSON lines
    Print(Workload),
    /// Write a workload to a topic
    Fill(fill::Fill),
    /// Write a workload to a topic as OTLP spans
    Spans(spans::Spans),
    /// Write a workload at a fixed rate, and time each call's report
    Latency(latency::Latency),
    /// Read events and write as much as another run did, until stopped
    Floor(floor::Floor),
    /// Count a topic's committed records
    Count(count::Count),
    /// Compare two topics of reports on the same events
    Compare(compare::Compare),
    /// Wait until a topic has the reports on this many calls
    Await { reports: String, calls: usize },
    /// Print the addresses of a proxy that delays traffic to the brokers, and run it until stopped
    Proxy(proxy::Proxy),
    /// Create a topic
    Create {
        topic: String,
        /// Each as key=value
        settings: Vec<String>,
    },
    /// Delete every topic whose name starts with a prefix
    Delete { prefix: String },
    /// Print a topic's end offsets, and then a group's committed offsets every 40 ms
    Watch { group: String, topic: String },
}

fn main() -> Result<()> {
    let found = match Command::parse() {
        Command::Print(workload) => return print(&workload),
        Command::Create { topic, settings } => return Cluster::from_env()?.create(&topic, &settings),
        Command::Delete { prefix } => return Cluster::from_env()?.delete(&prefix),
        Command::Watch { group, topic } => return Cluster::from_env()?.watch(&group, &topic),
        Command::Floor(floor) => return floor.run(&Cluster::from_env()?),
        Command::Proxy(proxy) => return proxy.run(&Cluster::from_env()?),
        Command::Await { reports, calls } => {
            return latency::answers(&Cluster::from_env()?.reader(&reports, &[])?, calls).map(drop);
        }
        Command::Fill(fill) => fill.run(&Cluster::from_env()?)?,
        Command::Latency(latency) => latency.run(&Cluster::from_env()?)?,
        Command::Spans(spans) => spans.run(&Cluster::from_env()?)?,
        Command::Count(count) => count.run(&Cluster::from_env()?)?,
        Command::Compare(compare) => compare.run(&Cluster::from_env()?)?,
    };
    println!("{found}");
    Ok(())
}

fn print(workload: &Workload) -> Result<()> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    for event in workload.events() {
        out.write_all(&event.encode(Encoding::Json))?;
        out.write_all(b"\n")?;
    }
    Ok(out.flush()?)
}
