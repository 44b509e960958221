//! What a check of a setting, a file or a server found.

use serde::Serialize;

use crate::domain::string_enum;

string_enum! {
    pub enum Verdict {
        Ok,
        /// The daemon runs all the same.
        Warning,
        Problem,
    }
}

#[derive(Debug, Serialize, thiserror::Error)]
#[error("{message}{}", fix.as_ref().map(|fix| format!("; {fix}")).unwrap_or_default())]
pub struct Finding {
    pub status: Verdict,
    pub message: String,
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(message: impl Into<String>) -> Self {
        Self { status: Verdict::Ok, message: message.into(), fix: None }
    }

    pub fn warning(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Verdict::Warning, message: message.into(), fix: Some(fix.into()) }
    }

    pub fn problem(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Verdict::Problem, message: message.into(), fix: Some(fix.into()) }
    }

    /// `fix` is for an error that doesn't bring its own.
    pub fn of(error: impl Into<anyhow::Error>, fix: &str) -> Self {
        error.into().downcast().unwrap_or_else(|error| Self::problem(format!("{error:#}"), fix))
    }
}
