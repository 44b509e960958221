//! Checks of the settings and of this machine.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context as _, Result};

use super::{Setup, disk};
use crate::http::api::Access;
use crate::observe::finding::Finding;
use crate::runtime::daemon::Role;
use crate::runtime::trigger::{Endpoint, Poster};
use crate::store::sqlite::Database;

const TIMEOUT: Duration = Duration::from_secs(3);
const OTHER_ADDRESS: &str = "set http.listen to a free address of this machine, such as 127.0.0.1:7412";

/// What the settings' own types can't rule out.
pub fn settings(setup: &Setup) -> Vec<Finding> {
    let (config, standalone) = (&setup.config, setup.is_standalone());
    let mode = if standalone { "standalone, since kafka.brokers isn't set" } else { "on Kafka" };
    let mut findings = vec![Finding::ok(format!("they load, and rotwatch runs {mode}"))];
    if standalone && !Role::suit_standalone(&setup.roles) {
        let message = "standalone, one process has all the roles";
        findings.push(Finding::problem(message, "set kafka.brokers, or leave out --roles"));
    }
    if standalone && config.clickhouse.url.is_some() {
        let message = "clickhouse.url has no effect: history goes to the SQLite file";
        findings.push(Finding::warning(message, "set kafka.brokers, or unset clickhouse.url"));
    }
    for (number, route) in (1..).zip(&config.trigger.route) {
        let opened =
            Endpoint::new(route, &config.trigger).with_context(|| format!("trigger.route number {number}"));
        findings.extend(
            opened.err().map(|error| Finding::of(error, "correct the route, as in docs/triggers.md")),
        );
    }
    for (number, route) in (1..).zip(&config.trigger.notify) {
        let opened =
            Poster::new(&route.slack.0, TIMEOUT).with_context(|| format!("trigger.notify number {number}"));
        findings.extend(
            opened.err().map(|error| Finding::of(error, "correct the route, as in docs/triggers.md")),
        );
    }
    findings
}

pub fn port(setup: &Setup) -> Vec<Finding> {
    let listen = &setup.config.http.listen;
    let mut findings = vec![match TcpListener::bind(listen) {
        Ok(_) => Finding::ok(format!("{listen} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse && is_running(setup) => {
            Finding::ok(format!("rotwatch is running at {listen}"))
        }
        Err(error) => Finding::problem(format!("can't listen on {listen}: {error}"), OTHER_ADDRESS),
    }];
    if let Some(address) = address(setup)
        && let Err(error) = Access::new(&setup.config.http, address, setup.has(Role::Api))
    {
        findings.push(Finding::of(error, "correct the http settings, as under Access in docs/api.md"));
    }
    findings
}

pub fn file(setup: &Setup) -> Vec<Finding> {
    let path = &setup.config.standalone.path;
    if !setup.is_standalone() {
        return Vec::new();
    }
    let name = path.display();
    // A folder that can't be measured can't be used either, which the other finding says.
    let room = Database::free_space(path).map(|free| disk::room(&name.to_string(), free));
    let file = match Database::examine(path).with_context(|| format!("can't use {name}")) {
        Ok(_) if Database::is_open(path) && !is_running(setup) => Finding::problem(
            format!("another rotwatch has {name} open"),
            "stop that one, or set standalone.path",
        ),
        Ok(Some(version)) => Finding::ok(format!("{name} has schema version {version}")),
        Ok(None) => Finding::ok(format!("{name} doesn't exist yet, and will be created")),
        Err(error) => {
            Finding::of(error, "set standalone.path to a file of its own, in a folder that it may write to")
        }
    };
    room.into_iter().chain([file]).collect()
}

fn address(setup: &Setup) -> Option<SocketAddr> {
    setup.config.http.listen.to_socket_addrs().ok()?.next()
}

/// Whether it is a rotwatch that has our address, as when we run beside the daemon.
fn is_running(setup: &Setup) -> bool {
    let Some(mut address) = address(setup).filter(|address| address.port() != 0) else { return false };
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let probe: Result<serde_json::Value> = setup.runtime.block_on(async {
        let client = reqwest::Client::builder().no_proxy().timeout(TIMEOUT).build()?;
        Ok(client.get(format!("http://{address}/healthz")).send().await?.json().await?)
    });
    probe.is_ok_and(|probe| probe["parts"].is_array())
}
