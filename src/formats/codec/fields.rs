//! From an event's fields, in JSON or Avro, to a checked event with its text digested.

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::loose::{Given, Loose};
use super::value::Field;
use super::{BadRecord, failure, usage};
use crate::domain::event::{
    Body, Cause, Compacted, Event, FinishReason, LlmCall, NewChunk, TaskStarted, ToolCall, Usage,
};
use crate::domain::file_key::FileKey;
use crate::domain::limits;
use crate::domain::units::{TextHash, Timestamp, Tokens};
use crate::scoring::digest::{self, Embedder};

macro_rules! fields {
    ($($name:ident)+) => {
        #[derive(Deserialize)]
        #[serde(field_identifier)]
        #[allow(non_camel_case_types)]
        enum Name {
            r#type,
            $($name,)+
            #[serde(other)]
            Unknown,
        }

        const NAMES: &[&str] = &["type", $(stringify!($name)),+];

        impl<'a> Fields<'a> {
            $(fn $name(&self) -> Field<'_, Loose<'a>> {
                self.get(Name::$name)
            })+
        }
    };
}

fields! {
    agent_id session_id timestamp event_id parent_agent_id agent_name trace_id labels copied
    model call_id input_tokens cache_read_tokens cache_write_tokens output_tokens reasoning_tokens
    context_window usage error max_output_tokens cache_write_1h_tokens finish_reason cost_usd limit_tokens
    context_tokens server_tool_calls argument_tokens instructions forced
    files_read files_written waiting follows_up side_call
    tool arguments arguments_hash result result_hash outcome_hash result_tokens
    chunk_id tokens text text_hash sketch kind relevance task_id stage_id gated modified_at
    importance source version derived_from
    chunk_ids description lifetime_seconds tokens_after kept_chunk_ids recommendation_id outcome
}

type Checked<T> = Result<T, BadRecord>;

/// Each field is kept as it came, since one that an event's type doesn't use must not fail it.
pub struct Fields<'a> {
    /// Only those that came, after a null that stands for the rest.
    values: Vec<Loose<'a>>,
    /// For each name, where its value is.
    places: [u8; NAMES.len()],
}

impl Default for Fields<'_> {
    fn default() -> Self {
        let mut values = Vec::with_capacity(24);
        values.push(Loose::Null);
        Self { values, places: [0; NAMES.len()] }
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some(place) = object.next_key::<Name>()?.map(|name| name as usize) {
            match self.places.get(place) {
                Some(0) => self.set(place, object.next_value()?),
                Some(_) => return Err(de::Error::duplicate_field(NAMES[place])),
                None => _ = object.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

impl<'a> Fields<'a> {
    pub fn place(name: &str) -> Option<usize> {
        NAMES.iter().position(|known| *known == name)
    }

    #[inline(always)]
    pub fn set(&mut self, place: usize, value: Loose<'a>) {
        self.places[place] = self.values.len() as u8;
        self.values.push(value);
    }

    fn get(&self, name: Name) -> Field<'_, Loose<'a>> {
        let place = name as usize;
        Field { name: NAMES[place], value: &self.values[usize::from(self.places[place])] }
    }

    /// Avro's times are always milliseconds, where a small number in JSON is seconds.
    pub fn timed_in_millis(&mut self) -> &Self {
        for name in [Name::timestamp, Name::modified_at] {
            let time = &mut self.values[usize::from(self.places[name as usize])];
            if let Some(millis) = time.as_f64().filter(|millis| *millis < Timestamp::FIRST_IN_MILLIS) {
                *time = Loose::Json((millis / 1000.0).into());
            }
        }
        self
    }

    pub fn event(&self, embedder: Option<&Embedder>) -> Checked<Event> {
        Ok(Event {
            body: self.body(embedder)?,
            agent_id: self.agent_id().required(Field::id)?,
            session_id: self.session_id().id()?,
            timestamp: self.timestamp().time()?,
            event_id: self.event_id().id()?,
            parent_agent_id: self.parent_agent_id().id()?,
            agent_name: self.agent_name().id()?,
            trace_id: self.trace_id().id()?,
            labels: self.labels().labels()?,
            copied: self.copied().flag()?,
        })
    }

    fn body(&self, embedder: Option<&Embedder>) -> Checked<Body> {
        let listed = |field: &Field<Loose>| field.ids(limits::LISTED_CHUNKS);
        let kind = self.get(Name::r#type);
        Ok(match kind.required(Field::parsed::<EventType>)?.0 {
            Cause::LlmCall => Body::LlmCall(self.llm_call()?),
            Cause::ToolCall => Body::ToolCall(self.tool_call(embedder)?),
            Cause::Chunk => Body::Chunk(self.chunk(embedder)?),
            Cause::ModelChanged => Body::ModelChanged {
                model: self.model().required(Field::id)?,
                context_window: self.context_window().limit()?,
            },
            Cause::ChunksRemoved => Body::ChunksRemoved {
                chunk_ids: self.chunk_ids().required(listed)?,
                tokens_after: self.tokens_after().tokens()?,
            },
            Cause::ChunkFlagged => Body::ChunkFlagged { chunk_id: self.chunk_id().required(Field::id)? },
            Cause::TaskStarted => Body::TaskStarted(TaskStarted {
                task_id: self.task_id().required(Field::id)?,
                stage_id: self.stage_id().id()?,
                lifetime_seconds: self.lifetime_seconds().seconds()?,
                sketch: self
                    .description()
                    .text()
                    .map(|text| digest::task(&text, embedder))
                    .or(self.sketch().parsed()?),
            }),
            Cause::Compacted => Body::Compacted(Compacted {
                tokens_after: self.tokens_after().tokens()?,
                kept_chunk_ids: listed(&self.kept_chunk_ids())?,
                recommendation_id: self.recommendation_id().id()?,
                forced: (!self.forced().value.json().is_null()).then(|| self.forced().flag()).transpose()?,
            }),
            Cause::RecommendationResult => Body::RecommendationResult {
                recommendation_id: self.recommendation_id().required(Field::id)?,
                result: self.result().required(Field::parsed)?,
            },
            Cause::SessionEnded | Cause::Expired => Body::SessionEnded { outcome: self.outcome().parsed()? },
        })
    }

    fn has_error(&self) -> bool {
        failure::is_error(&self.error().value.json())
    }

    fn llm_call(&self) -> Checked<LlmCall> {
        let failure =
            self.error().text().filter(|_| self.has_error()).map(|words| failure::failed_call(&words));
        let LlmCall { error, limit_tokens: named_limit, .. } = failure.unwrap_or_default();
        let stated = self.input_tokens().tokens()?;
        let object = self.usage().value.json();
        let given = match &*object {
            Value::Null => None,
            // The counts win, so an odd usage object beside them does no harm.
            object if stated.is_some() || error.is_some() => usage::read(object).ok(),
            object => Some(usage::read(object)?),
        };
        if stated.is_none() && given.is_none() && error.is_none() {
            return Err(BadRecord::at(
                "input_tokens",
                "this field is required, unless there is `usage` or `error`",
            ));
        }
        let given = given.unwrap_or_default();
        Ok(LlmCall {
            model: self.model().id()?,
            call_id: self.call_id().id()?,
            usage: usage::checked(Usage {
                context_tokens: self.context_tokens().limit()?.or(given.context_tokens),
                input_tokens: stated.unwrap_or(given.input_tokens),
                cache_read_tokens: self.cache_read_tokens().tokens()?.unwrap_or(given.cache_read_tokens),
                cache_write_tokens: self.cache_write_tokens().tokens()?.unwrap_or(given.cache_write_tokens),
                cache_write_1h_tokens: self
                    .cache_write_1h_tokens()
                    .tokens()?
                    .unwrap_or(given.cache_write_1h_tokens),
                output_tokens: self.output_tokens().tokens()?.unwrap_or(given.output_tokens),
                reasoning_tokens: self.reasoning_tokens().tokens()?.unwrap_or(given.reasoning_tokens),
                server_tool_calls: self
                    .server_tool_calls()
                    .tokens()?
                    .map_or(given.server_tool_calls, |calls| calls.0 as u32),
            })?,
            context_window: self.context_window().tokens()?.filter(|window| *window > Tokens::ZERO),
            error,
            max_output_tokens: self.max_output_tokens().limit()?,
            finish_reason: self.finish_reason().value.as_str().and_then(FinishReason::from_provider),
            cost_usd: self.cost_usd().dollars()?.or_else(|| usage::cost(&object)),
            side_call: self.side_call().flag()?,
            limit_tokens: self.limit_tokens().limit()?.or(named_limit),
        })
    }

    fn tool_call(&self, embedder: Option<&Embedder>) -> Checked<ToolCall> {
        let arguments = Some(self.arguments().value.json()).filter(|arguments| !arguments.is_null());
        let result = self.result().text();
        let digested = digest::tool_call(
            self.tool().required(Field::id)?,
            arguments.as_deref(),
            result.as_deref(),
            embedder,
        );
        Ok(ToolCall {
            call_id: self.call_id().id()?,
            error: self.has_error(),
            result_tokens: self
                .result_tokens()
                .tokens()?
                .or_else(|| result.as_deref().map(digest::estimate_parts))
                .unwrap_or_default(),
            arguments_hash: digested.arguments_hash.or(hashed(self.arguments_hash())),
            result_hash: digested.result_hash.or(hashed(self.result_hash())),
            outcome_hash: digested.outcome_hash.or(hashed(self.outcome_hash())),
            source: hashed(self.source()).or(digested.source),
            sketch: self.sketch().parsed()?.or(digested.sketch),
            argument_tokens: self.argument_tokens().tokens()?.unwrap_or(digested.argument_tokens),
            instructions: self.instructions().flag()? || digested.instructions,
            files_read: file_keys(self.files_read())?.unwrap_or(digested.files_read),
            files_written: file_keys(self.files_written())?.unwrap_or(digested.files_written),
            waiting: self.waiting().flag()? || digested.waiting,
            tool: digested.tool,
        })
    }

    fn chunk(&self, embedder: Option<&Embedder>) -> Checked<NewChunk> {
        let chunk_id = self.chunk_id().required(Field::id)?;
        let kind = self.kind().parsed()?.unwrap_or_default();
        let tokens = self.tokens().tokens()?;
        let text = self.text().text();
        let digested = match &text {
            Some(text) => digest::chunk(chunk_id, kind, text, embedder),
            None if tokens.is_some() => NewChunk { chunk_id, kind, ..NewChunk::default() },
            None => return Err(BadRecord::at("tokens", "this field is required, unless there is `text`")),
        };
        Ok(NewChunk {
            tokens: tokens.or_else(|| text.as_deref().map(digest::estimate_parts)).unwrap_or_default(),
            relevance: self.relevance().share()?,
            task_id: self.task_id().id()?,
            stage_id: self.stage_id().id()?,
            gated: self.gated().flag()?,
            follows_up: self.follows_up().flag()? || digested.follows_up,
            modified_at: self.modified_at().time()?,
            importance: self.importance().share()?,
            source: hashed(self.source()),
            version: hashed(self.version()),
            derived_from: self.derived_from().ids(limits::PARENTS)?.unwrap_or_default(),
            text_hash: digested.text_hash.or(hashed(self.text_hash())),
            sketch: self.sketch().parsed()?.or(digested.sketch),
            ..digested
        })
    }
}

/// Any cause but `expired`, which only rotwatch gives.
struct EventType(Cause);

impl std::str::FromStr for EventType {
    type Err = String;
    fn from_str(word: &str) -> Result<Self, String> {
        let cause = word.trim().parse().ok().filter(|cause| *cause != Cause::Expired);
        cause.map(Self).ok_or_else(|| {
            let types = Cause::ALL.iter().filter(|cause| **cause != Cause::Expired);
            format!("expected one of {}", Vec::from_iter(types.map(|cause| cause.as_str())).join(", "))
        })
    }
}

fn file_keys(field: Field<Loose>) -> Checked<Option<Vec<FileKey>>> {
    Ok(field.ids(limits::FILES)?.map(|paths| paths.iter().map(|path| FileKey::of(path)).collect()))
}

fn hashed(field: Field<Loose>) -> Option<TextHash> {
    field.text().filter(|text| !text.is_empty()).map(|text| TextHash::read(&text))
}
