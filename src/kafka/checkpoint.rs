//! What a partition's state stands for, and whether the input still agrees with it.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::transport::{InputBounds, Offset, Outgoing, PartitionId, Topic};
use super::{Cluster, TopicId};
use crate::domain::units::Timestamp;
use crate::scoring::engine::state;

pub const START_AFRESH: &str = "to start afresh, give kafka.prefix and kafka.topics.state new names";

/// Closes every transaction on a state partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub next_offset: Offset,
    /// The latest arrival, which is the time while a backlog is worked off.
    pub clock: Timestamp,
    pub partitions: i32,
    pub sessions: usize,
    /// The events topic that `next_offset` is in. None from the first release, or from brokers with no ids.
    #[serde(default)]
    pub topic_id: Option<TopicId>,
    /// `rotwatch grow` has begun to move sessions, and hasn't finished.
    #[serde(default)]
    pub growing: bool,
}

impl Checkpoint {
    pub const KEY: &[u8] = b"checkpoint";

    pub fn record(&self, id: PartitionId) -> Outgoing {
        Outgoing::new(Topic::State, Some(id), Self::KEY.into(), Some(state::encode(self)))
    }

    pub fn check_sessions(&self, id: PartitionId, found: usize) -> Result<()> {
        ensure!(
            found == self.sessions,
            "state partition {id} has {found} sessions, but its checkpoint counts {}, so records were deleted; \
             {START_AFRESH}",
            self.sessions
        );
        Ok(())
    }
}

/// The scorers' input.
pub struct Input {
    pub topic: String,
    pub group: String,
    pub skip_expired_events: bool,
}

impl Input {
    pub const GROUP: &str = "score";

    pub fn of(cluster: &Cluster) -> Self {
        Self {
            topic: cluster.events_topic(),
            group: cluster.name(Self::GROUP),
            skip_expired_events: cluster.settings.skip_expired_events,
        }
    }

    /// Names what is wrong if the group's offset shows that it, or the state, has been changed.
    pub fn disagreement(
        &self,
        id: PartitionId,
        stored: Option<Checkpoint>,
        bounds: InputBounds,
    ) -> Option<String> {
        let group = &self.group;
        match (stored, bounds.committed?) {
            (None, committed) => Some(format!(
                "group {group} is at offset {committed} of partition {id}, but the state topic has no checkpoint \
                 for it, so the state was deleted. Restore that topic from a copy, or delete the group to score \
                 all retained events again, which repeats their reports"
            )),
            (Some(Checkpoint { topic_id, .. }), _) if TopicId::is_replaced(topic_id, bounds.topic_id) => None,
            // A restarting broker can lose a committed transaction's offsets, and keep its records.
            (Some(stored), committed) if bounds.committed_by_scorer && committed < stored.next_offset => None,
            (Some(Checkpoint { next_offset, .. }), committed) if next_offset != committed => Some(format!(
                "group {group} is at offset {committed} of partition {id}, but the state was stored at offset \
                 {next_offset}, so the group's offsets were moved. Delete the group to go on from the state"
            )),
            _ => None,
        }
    }

    /// Where to go on reading. It is an error if events are missing before that, unless they may be skipped.
    pub fn next_offset(&self, id: PartitionId, stored: Checkpoint, bounds: InputBounds) -> Result<Offset> {
        let (topic, next_offset) = (&self.topic, stored.next_offset);
        if TopicId::is_replaced(stored.topic_id, bounds.topic_id) {
            let gone = format!(
                "{topic} was deleted and made anew, so any events that its partition {id} had from offset \
                 {next_offset} on were never scored"
            );
            ensure!(
                self.skip_expired_events,
                "{gone}; to keep the sessions and score the new topic from its start, set kafka.skip_expired_events"
            );
            tracing::warn!("{gone}; scoring the new topic from its start");
            return Ok(bounds.earliest);
        }
        ensure!(
            next_offset <= bounds.end,
            "partition {id} of {topic} ends at offset {}, before the state's {next_offset}, so the topic was \
             made anew or has lost records; {START_AFRESH}",
            bounds.end
        );
        if next_offset < bounds.earliest {
            let gone = format!("offsets {next_offset} to {} of {topic} partition {id}", bounds.earliest - 1);
            if !self.skip_expired_events {
                bail!(
                    "{gone} were deleted before they were scored; to go on without them, set kafka.skip_expired_events"
                );
            }
            tracing::warn!("skipping {gone}, which were deleted before they were scored");
        }
        Ok(next_offset.max(bounds.earliest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_of_the_first_release_opens_and_fits_any_topic() {
        let stored: Checkpoint = state::decode(b"\x02\x94\x03\xcd\x03\xe8\x0c\x01").unwrap();
        let expected = Checkpoint {
            next_offset: 3,
            clock: Timestamp(1000),
            partitions: 12,
            sessions: 1,
            ..Checkpoint::default()
        };
        assert_eq!(stored, expected);
        let input = Input { topic: "events".into(), group: "score".into(), skip_expired_events: false };
        let bounds = InputBounds {
            topic_id: Some(TopicId(7.try_into().unwrap())),
            committed: Some(3),
            committed_by_scorer: false,
            earliest: 0,
            end: 9,
        };
        assert_eq!(input.next_offset(0, stored, bounds).unwrap(), 3);
    }

    #[test]
    fn only_a_scorers_own_offset_may_differ_from_the_checkpoint_and_only_by_being_behind() {
        let input = Input { topic: "events".into(), group: "score".into(), skip_expired_events: false };
        let stored = Checkpoint { next_offset: 5, ..Checkpoint::default() };
        let agreed = |committed_by_scorer| {
            [4, 5, 6].map(Some).map(|committed| {
                let bounds =
                    InputBounds { topic_id: None, committed, committed_by_scorer, earliest: 0, end: 9 };
                input.disagreement(0, Some(stored), bounds).is_none()
            })
        };
        assert_eq!(agreed(true), [true, true, false]);
        assert_eq!(agreed(false), [false, true, false]);
    }
}
