//! Checks of Kafka, the schema registry and ClickHouse, as the roles would use them.

use std::time::Duration;

use anyhow::{Context as _, Result};

use super::{Setup, disk};
use crate::kafka::registry::Registry;
use crate::kafka::{Cluster, MetadataClient, SetupError, Topic};
use crate::observe::finding::Finding;
use crate::runtime::daemon::Role;
use crate::store::{ClickHouse, Ddl, NewerSchema};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Both clients give their causes only as text. The first entry whose words are in it has the fix.
type Fixes = &'static [(&'static str, &'static str)];

const KAFKA_FIXES: Fixes = &[
    ("takes its tokens from", "docs/security.md has the settings"),
    ("can't get a token", "check the settings under kafka.oauth, and that their source answers"),
    ("invalid_token", "check that the token has the audience, issuer and scope that the brokers expect"),
    ("bad setting", "correct it: librdkafka's CONFIGURATION.md lists the properties"),
    (
        "certificate verify failed",
        "set ssl.ca.location in kafka.properties, and use a name that the certificate has",
    ),
    ("SASL auth", "check sasl.username, sasl.password and sasl.mechanism in kafka.properties"),
    ("mechanism", "set sasl.mechanism in kafka.properties to one that the brokers offer"),
    (
        "",
        "check kafka.brokers, that the brokers are up, and that security.protocol in kafka.properties is theirs",
    ),
];
const CLICKHOUSE_FIXES: Fixes = &[
    ("ca_file", "set it to a PEM file with the certificate of the server's authority"),
    ("certificate verify failed", "set clickhouse.ca_file, and use a name that the certificate has"),
    ("AUTHENTICATION_FAILED", "check clickhouse.user and clickhouse.password"),
    ("REQUIRED_PASSWORD", "set clickhouse.user and clickhouse.password"),
    ("ACCESS_DENIED", "give this user the grants of its role, as in docs/security.md"),
    (
        "",
        "check that the server is up, and that clickhouse.url has its HTTP port (often 8123, or 8443 for https)",
    ),
];

pub fn kafka(setup: &Setup) -> Vec<Finding> {
    let Some(cluster) = Cluster::new(&setup.config.kafka) else { return Vec::new() };
    let mut topics = Vec::new();
    for (role, needed) in [
        (Role::Score, Topic::SCORING),
        (Role::Api, Topic::SENDING),
        (Role::Normalize, Topic::SENDING),
        (Role::History, Topic::READING),
    ] {
        let new = Vec::from_iter(needed.iter().filter(|topic| setup.has(role) && !topics.contains(*topic)));
        topics.extend(new);
    }
    let mut findings = Vec::new();
    let examined = setup.runtime.block_on(async {
        let brokers = MetadataClient::new(&cluster)?.brokers()?;
        findings.push(Finding::ok(format!("connected; the brokers are at {}", brokers.join(", "))));
        findings.extend(cluster.examine(&topics).await?);
        if setup.has(Role::Api) || setup.has(Role::Score) {
            findings.push(cluster.examine_answers(setup.has(Role::Api)).await?);
        }
        Ok(())
    });
    findings.extend(examined.err().map(|error| match error {
        SetupError::Refused(error) => diagnose(error, KAFKA_FIXES),
        unreachable => diagnose(unreachable.into(), KAFKA_FIXES),
    }));
    findings
}

pub fn registry(setup: &Setup) -> Vec<Finding> {
    let Some(cluster) = Cluster::new(&setup.config.kafka) else { return Vec::new() };
    let Some(registry) = Registry::new(&setup.config.schema_registry).transpose() else { return Vec::new() };
    let checked = setup.runtime.block_on(async { registry?.check(&cluster).await });
    vec![
        checked.map_or_else(
            |error| Finding::of(error, "see docs/avro.md for the registry's settings"),
            Finding::ok,
        ),
    ]
}

pub fn clickhouse(setup: &Setup) -> Vec<Finding> {
    if setup.is_standalone() {
        return Vec::new();
    }
    let store = match ClickHouse::new(&setup.config.clickhouse) {
        Ok(Some(store)) => store,
        Ok(None) => return without_history(setup).into_iter().collect(),
        Err(error) => return vec![diagnose(error, CLICKHOUSE_FIXES)],
    };
    let mut findings = Vec::new();
    let examined = async {
        let release = store.release().await?;
        findings.push(Finding::ok(format!("connected to ClickHouse {release} at {}", store.origin)));
        if setup.has(Role::Api) || setup.has(Role::History) {
            findings.push(schema(setup, store.version().await)?);
        }
        if setup.has(Role::History) {
            findings.push(disk::room("ClickHouse", store.free_space().await?));
        }
        anyhow::Ok(())
    };
    let examined = setup
        .runtime
        .block_on(async { tokio::time::timeout(TIMEOUT, examined).await.ok().context("no answer in time")? });
    let failure = examined.with_context(|| format!("can't use ClickHouse at {}", store.origin)).err();
    findings.extend(failure.map(|error| diagnose(error, CLICKHOUSE_FIXES)));
    findings
}

fn without_history(setup: &Setup) -> Option<Finding> {
    let fix = "set clickhouse.url";
    if setup.roles.contains(&Role::History) {
        return Some(Finding::problem("the history role has nowhere to write", fix));
    }
    setup
        .has(Role::Api)
        .then(|| Finding::warning("no history is kept, so queries and the dashboard won't work", fix))
}

fn schema(setup: &Setup, version: Result<usize>) -> Result<Finding> {
    let (database, known) = (&setup.config.clickhouse.database, Ddl::VERSION);
    let found = match version {
        Err(newer) if newer.is::<NewerSchema>() => {
            return Ok(Finding::of(newer, "install the later release, or set another clickhouse.database"));
        }
        other => other?,
    };
    let state = match found {
        0 => format!("{database} has no tables that this user can see"),
        _ => format!("{database} has schema version {found}"),
    };
    Ok(if found == known {
        Finding::ok(state)
    } else if setup.has(Role::History) {
        Finding::ok(format!("{state}; the history role will bring it to version {known}"))
    } else {
        Finding::problem(
            format!("{state}, and queries need version {known}"),
            "start the history role, or run the output of `rotwatch schema`; then check this user's grants",
        )
    })
}

fn diagnose(error: anyhow::Error, fixes: Fixes) -> Finding {
    let cause = format!("{error:#}");
    Finding::of(error, fixes.iter().find(|(words, _)| cause.contains(words)).map_or("", |(_, fix)| fix))
}
