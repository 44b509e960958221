//! All that `trigger` takes from its settings, and so replaces when they are reloaded.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::delivery::{Call, Outcome};
use super::program::Program;
use super::rules::DeliveryRules;
use super::webhook::{Poster, Webhook};
use crate::config;

pub struct Routes {
    pub rules: DeliveryRules,
    /// One for each route of the rules.
    pub endpoints: Vec<Arc<Endpoint>>,
    pub notify: Vec<(config::Notify, Arc<Poster>)>,
}

pub enum Endpoint {
    Webhook(Webhook),
    Program(Program),
    /// For a dry run that names none.
    Nowhere,
}

impl Endpoint {
    pub fn new(route: &config::Route, settings: &config::Trigger) -> Result<Self> {
        let timeout = settings.timeout();
        let secret = route.secret.as_ref().or(settings.secret.as_ref());
        match (&route.webhook, &route.command) {
            (Some(url), None) => Webhook::new(&url.0, secret, timeout).map(Self::Webhook),
            (None, Some(words)) => Program::new(words, timeout).map(Self::Program),
            _ => bail!("give either a webhook or a command"),
        }
    }

    pub(super) async fn call(&self, call: &Call) -> Outcome {
        match self {
            Self::Webhook(webhook) => webhook.call(call).await,
            Self::Program(program) => program.call(call).await,
            Self::Nowhere => Ok(()),
        }
    }
}
