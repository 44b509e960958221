//! Finds what would stop `serve`, and says how to mend it. No check changes anything.

mod disk;
mod local;
mod servers;

use tokio::runtime::Handle;

use crate::config::Config;
use crate::observe::finding::Finding;
use crate::runtime::daemon::Role;

/// Blocks. It finds nothing where it doesn't apply.
type Check = fn(&Setup) -> Vec<Finding>;

pub const SETTINGS: &str = "settings";

const CHECKS: &[(&str, Check)] = &[
    (SETTINGS, local::settings),
    ("http", local::port),
    ("file", local::file),
    ("kafka", servers::kafka),
    ("registry", servers::registry),
    ("clickhouse", servers::clickhouse),
];

/// What `serve` would be given.
pub struct Setup {
    pub config: Config,
    /// Empty for all.
    pub roles: Vec<Role>,
    pub runtime: Handle,
}

impl Setup {
    /// Runs each check as its findings are asked for, since one that times out takes a while.
    pub fn findings(&self) -> impl Iterator<Item = (&'static str, Finding)> {
        CHECKS.iter().flat_map(|(name, check)| check(self).into_iter().map(|finding| (*name, finding)))
    }

    fn has(&self, role: Role) -> bool {
        self.roles.is_empty() || self.roles.contains(&role)
    }

    fn is_standalone(&self) -> bool {
        self.config.kafka.brokers().is_none()
    }
}
