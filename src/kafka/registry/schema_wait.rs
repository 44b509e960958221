//! Holds a partition at a record whose schema can't be had yet.
//!
//! Its reader goes on polling, and so keeps its place in the group and serves its other partitions.
//! What comes from the held one is dropped, and read again once the schema is known.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::formats::codec::{SchemaId, WriterSchema, confluent};
use crate::kafka::transport::{Offset, PartitionId};

pub trait Schemas: Send + Sync {
    /// Blocks for a moment at most. An `Err` says why there is no answer yet.
    fn find(&self, id: SchemaId) -> Result<Arc<WriterSchema>, String>;
}

pub enum Admission {
    /// With the schema that the record names, if it names one and there is a registry.
    Admitted(Option<Arc<WriterSchema>>),
    /// The partition will be read again from this offset.
    HeldAt(Offset),
}

pub struct SchemaWait {
    schemas: Option<Arc<dyn Schemas>>,
    holds: BTreeMap<PartitionId, Hold>,
}

struct Hold {
    offset: Offset,
    id: SchemaId,
    cause: String,
}

impl SchemaWait {
    pub fn new(schemas: Option<Arc<dyn Schemas>>) -> Self {
        Self { schemas, holds: BTreeMap::new() }
    }

    pub fn admit(&mut self, partition: PartitionId, offset: Offset, value: &[u8]) -> Admission {
        if let Some(hold) = self.holds.get(&partition) {
            return Admission::HeldAt(hold.offset);
        }
        let Some((schemas, (id, _))) = self.schemas.as_ref().zip(confluent::split(value)) else {
            return Admission::Admitted(None);
        };
        match schemas.find(id) {
            Ok(schema) => Admission::Admitted(Some(schema)),
            Err(cause) => {
                self.holds.insert(partition, Hold { offset, id, cause });
                Admission::HeldAt(offset)
            }
        }
    }

    /// While it is, word that its end has been reached means nothing.
    pub fn holds(&self, partition: PartitionId) -> bool {
        self.holds.contains_key(&partition)
    }

    /// Call it between batches. `seek` says whether it worked.
    pub fn reopen(&mut self, mut seek: impl FnMut(PartitionId, Offset) -> bool) {
        let Some(schemas) = &self.schemas else { return };
        self.holds.retain(|partition, hold| match schemas.find(hold.id) {
            Ok(_) => !seek(*partition, hold.offset),
            Err(cause) => {
                hold.cause = cause;
                true
            }
        });
    }

    /// Forgets the partitions that are no longer ours.
    pub fn retain(&mut self, is_ours: impl Fn(PartitionId) -> bool) {
        self.holds.retain(|partition, _| is_ours(*partition));
    }

    pub fn obstacle(&self, topic: &str) -> Option<String> {
        let (partition, hold) = self.holds.first_key_value()?;
        Some(format!("{topic} partition {partition} is held: {}", hold.cause))
    }
}
