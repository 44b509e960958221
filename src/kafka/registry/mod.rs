//! A Confluent-compatible Schema Registry: the schemas of others' records, and ids for ours.

mod cache;
mod client;
mod schema_wait;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

pub use schema_wait::{Admission, SchemaWait, Schemas};

use super::transport::Topic;
use super::{Cluster, SetupError};
use crate::config::SchemaRegistry;
use crate::formats::codec::{self, BadRecord, Encoding, SchemaId, WriterSchema};
use cache::{Cache, Found};
use client::{Client, Failure};

/// Schemas that one schema may draw on, all told.
const REFERENCES: usize = 100;

// The API's error codes.
const NO_SUBJECT: u32 = 40401;
const NO_VERSION: u32 = 40402;
const NO_SCHEMA: u32 = 40403;

#[derive(Clone)]
pub struct Registry {
    client: Client,
    auto_register: bool,
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
struct Reference {
    subject: String,
    version: i32,
}

#[derive(Deserialize)]
struct Identified {
    id: u32,
}

/// One of our schemas, and the subject that Confluent's clients would give it.
struct Ours {
    subject: String,
    source: &'static str,
    file: &'static str,
}

impl Ours {
    fn event(cluster: &Cluster) -> Self {
        let subject = format!("{}-value", cluster.topic(Topic::Events));
        Self { subject, source: codec::EVENT_SCHEMA, file: "schemas/avro/event.avsc" }
    }

    fn report(cluster: &Cluster) -> Self {
        let subject = format!("{}-value", cluster.topic(Topic::Reports));
        Self { subject, source: codec::REPORT_SCHEMA, file: "schemas/avro/report.avsc" }
    }

    fn body(&self) -> Value {
        json!({"schema": self.source})
    }

    fn ask_someone(&self) -> String {
        format!("have {} registered under the subject {}", self.file, self.subject)
    }

    fn clash(&self) -> String {
        let Self { subject, file, .. } = self;
        format!(
            "{file} isn't compatible with the subject {subject}: set its compatibility to NONE, or use JSON"
        )
    }
}

impl Registry {
    /// None if no registry is set.
    pub fn new(settings: &SchemaRegistry) -> Result<Option<Self>> {
        let client = Client::new(settings)?;
        Ok(client.map(|client| Self { client, auto_register: settings.auto_register }))
    }

    /// For readers. Those that share the result share its cache.
    pub fn schemas(registry: Option<&Self>) -> Option<Arc<dyn Schemas>> {
        let registry = registry?.clone();
        Some(Arc::new(Cache::new(move |id| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(registry.look_up(id))
        })))
    }

    /// With a registry, Avro events are written with its id for their schema.
    pub async fn for_events(
        registry: Option<&Self>,
        cluster: &Cluster,
        wanted: Encoding,
    ) -> Result<Encoding> {
        match registry.filter(|_| wanted == Encoding::Avro) {
            Some(registry) => registry.register(&Ours::event(cluster)).await.map(Encoding::Registered),
            None => Ok(wanted),
        }
    }

    /// The same for reports. Whatever stands in the way can be mended at the registry, so it is waited for.
    pub async fn for_reports(registry: Option<&Self>, cluster: &Cluster) -> Result<Encoding, SetupError> {
        let wanted = cluster.settings.output_format;
        let Some(registry) = registry.filter(|_| wanted == Encoding::Avro) else { return Ok(wanted) };
        let id = registry.register(&Ours::report(cluster)).await;
        id.map(Encoding::Registered).map_err(|error| SetupError::Unreachable(format!("{error:#}")))
    }

    /// Says how things stand, or fails with the remedy. It changes nothing, so it can't tell
    /// whether our credentials may register a schema.
    pub async fn check(&self, cluster: &Cluster) -> Result<String> {
        self.greet().await?;
        let (name, ours) = (&self.client, Ours::report(cluster));
        let subject = &ours.subject;
        if cluster.settings.output_format != Encoding::Avro {
            return Ok(format!("{name} answers"));
        } else if let Some(id) = self.id_of(&ours).await? {
            return Ok(format!("{name} has the report schema under {subject}, with id {id}"));
        }
        // Not every registry has modes, or shows them to everyone.
        let mode =
            self.client.get::<Value>(&["mode", subject], "defaultToGlobal=true").await.unwrap_or_default();
        if let Some(mode) = mode["mode"].as_str().filter(|mode| *mode != "READWRITE") {
            bail!("{name} is in {mode} mode: {}", ours.ask_someone());
        }
        let path = ["compatibility", "subjects", subject, "versions", "latest"];
        match self.client.post::<Value>(&path, "", &ours.body()).await {
            Ok(verdict) => ensure!(verdict["is_compatible"] != false, ours.clash()),
            Err(Failure::Answered { code: NO_SUBJECT | NO_VERSION, .. }) => {}
            Err(failure) => return Err(failure.into()),
        }
        Ok(format!("{name} answers, and `serve` will register the report schema under {subject}"))
    }

    /// Shows that the address is a registry's, and that it lets us in.
    async fn greet(&self) -> Result<(), Failure> {
        self.client.get::<Vec<String>>(&["schemas", "types"], "").await.map(drop)
    }

    /// Looks first, which takes only the right to read.
    async fn register(&self, ours: &Ours) -> Result<u32> {
        if let Some(id) = self.id_of(ours).await? {
            return Ok(id);
        }
        match self.client.post(&["subjects", &ours.subject, "versions"], "", &ours.body()).await {
            Ok(Identified { id }) => Ok(id),
            Err(Failure::Answered { status: 409, .. }) => bail!(ours.clash()),
            Err(Failure::Answered { status: 401..=422, said, .. }) => {
                bail!("{said}. It won't let us register a schema: {}", ours.ask_someone())
            }
            Err(failure) => Err(failure.into()),
        }
    }

    /// None if it is missing, and we may register it.
    async fn id_of(&self, ours: &Ours) -> Result<Option<u32>> {
        // Whoever registered it may have had it normalized.
        for query in ["", "normalize=true"] {
            match self.client.post(&["subjects", &ours.subject], query, &ours.body()).await {
                Ok(Identified { id }) => return Ok(Some(id)),
                Err(Failure::Answered { code: NO_SUBJECT..=NO_SCHEMA, .. }) => {}
                Err(failure) => return Err(failure.into()),
            }
        }
        ensure!(self.auto_register, "schema_registry.auto_register is off: {}", ours.ask_someone());
        Ok(None)
    }

    /// An `Err` means wait.
    async fn look_up(&self, id: SchemaId) -> Result<Found> {
        let (name, text) = (&self.client, id.to_string());
        let path = ["schemas", if matches!(id, SchemaId::Guid(_)) { "guids" } else { "ids" }, &text];
        let Some(Registered { schema, kind, references }) = self.fetch(&path, "").await? else {
            return Ok(Found::Missing(BadRecord::new(format!("{name} has no schema with id {id}"))));
        };
        let schema = match kind.as_deref().unwrap_or("AVRO") {
            "AVRO" => {
                let (mut sources, references) = (Vec::new(), references.unwrap_or_default());
                match self.follow(references, &mut HashSet::new(), &mut sources).await? {
                    Ok(()) => WriterSchema::avro(&schema, &sources),
                    Err(why) => return Ok(Found::Missing(BadRecord::new(format!("schema {id} {why}")))),
                }
            }
            "JSON" => Ok(WriterSchema::Json),
            other => Err(BadRecord::new(format!("it is {other:.20}: send Avro or JSON"))),
        };
        let unusable = |why| WriterSchema::Unusable(BadRecord::new(format!("schema {id}: {why}")));
        Ok(Found::Schema(schema.unwrap_or_else(unusable)))
    }

    /// Adds each schema after those that it refers to.
    async fn follow(
        &self,
        references: Vec<Reference>,
        seen: &mut HashSet<Reference>,
        sources: &mut Vec<String>,
    ) -> Result<Result<(), String>> {
        for reference in references {
            if !seen.insert(reference.clone()) {
                continue;
            } else if seen.len() > REFERENCES {
                return Ok(Err(format!("refers to more than {REFERENCES} others")));
            }
            let Reference { subject, version } = reference;
            let path = ["subjects", &subject, "versions", &version.to_string()];
            let found = self.fetch(&path, "deleted=true").await;
            let Some(found) = found.with_context(|| format!("can't fetch the subject {subject}"))? else {
                return Ok(Err(format!("refers to version {version} of {subject}, which is gone")));
            };
            if let Err(why) =
                Box::pin(self.follow(found.references.unwrap_or_default(), seen, sources)).await?
            {
                return Ok(Err(why));
            }
            sources.push(found.schema);
        }
        Ok(Ok(()))
    }

    /// None only on the word of a registry: a proxy's 404, or a wrong URL's, must cost no record.
    async fn fetch(&self, path: &[&str], query: &str) -> Result<Option<Registered>, Failure> {
        let mut greeted = false;
        loop {
            match self.client.get(path, query).await {
                Err(Failure::Answered { code: NO_SUBJECT..=NO_SCHEMA, .. }) => return Ok(None),
                // As for a GUID where there are none, or a number too large to be an id.
                Err(Failure::Answered { status: 400 | 404 | 422, .. }) if greeted => return Ok(None),
                Err(Failure::Answered { status: 400 | 404 | 422, .. }) => self.greet().await?,
                other => return other.map(Some),
            }
            greeted = true;
        }
    }
}
