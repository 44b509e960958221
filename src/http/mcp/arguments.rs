//! The tools' arguments. Their comments are what a model reads.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de};

use crate::domain::limits;

#[derive(Deserialize, JsonSchema)]
pub struct Check {
    /// Your estimate of the tokens now in your context window.
    pub token_count: Whole<1, { limits::TOKENS }>,
    /// Your model: any provider's id for it, or a Hugging Face repository. Others get cautious defaults.
    pub model: Option<Name>,
    /// How long this session has run.
    pub session_duration_minutes: Option<Whole<0, { u32::MAX as u64 }>>,
    /// The tool calls made in this session.
    pub tool_calls_count: Option<Whole<0, { u32::MAX as u64 }>>,
    /// Your task and recent actions, in brief. It isn't stored and doesn't change the score.
    #[expect(dead_code, reason = "context-rot-detection's callers send it")]
    context_summary: Option<String>,
    /// A name for you, under which get_health_history finds this check.
    pub agent_id: Option<Name>,
}

#[derive(Deserialize, JsonSchema)]
pub struct History {
    /// The agent_id that was given to check_my_health.
    pub agent_id: Name,
    /// The most checks to return. The default is 20.
    pub limit: Option<Whole<1, 100>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct AgentArguments {
    /// The agent_id in the agent's events.
    pub agent_id: Name,
    /// The default is the session that was heard from last.
    pub session_id: Option<Name>,
}

/// An integer within bounds. As in JSON Schema, 5.0 is one.
#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, description = "", extend("type" = "integer", "minimum" = LEAST, "maximum" = MOST))]
pub struct Whole<const LEAST: u64, const MOST: u64>(#[schemars(with = "serde_json::Number")] pub u64);

impl<'de, const LEAST: u64, const MOST: u64> Deserialize<'de> for Whole<LEAST, MOST> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let given = serde_json::Value::deserialize(from)?;
        let fits = |number: &f64| number.fract() == 0.0 && (LEAST as f64..=MOST as f64).contains(number);
        let expected = || de::Error::custom(format!("expected a whole number from {LEAST} to {MOST}"));
        given.as_f64().filter(fits).map(|number| Self(number as u64)).ok_or_else(expected)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        let fits = text.len() <= limits::ID_BYTES;
        fits.then_some(Self(text)).ok_or_else(|| format!("expected at most {} bytes", limits::ID_BYTES))
    }
}

/// Arguments whose errors name the one at fault.
pub struct Named<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde_path_to_error::deserialize(from).map(Self).map_err(de::Error::custom)
    }
}

impl<T: JsonSchema> JsonSchema for Named<T> {
    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}
