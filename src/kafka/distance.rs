//! Sizes fetches and transactions by the round trip to the brokers.
//!
//! Each takes a few round trips however little it carries, so far from the brokers it must carry more.
//! Near them, larger ones would only cost memory.

use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

use super::clients::QUERY_TIMEOUT;

/// Sizes grow in proportion to a round trip that is longer than this.
const NEAR: Duration = Duration::from_millis(4);
const FARTHEST: usize = 10;
const NEAR_BATCH_BYTES: usize = 4 << 20;
/// A transaction should take no longer, which is far inside its timeout.
const LONGEST_COMMIT: Duration = Duration::from_millis(1500);

/// How many times the sizes for near brokers to use.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Distance(usize);

impl Distance {
    pub const NEAR: Self = Self(1);

    /// Takes the quickest of a few questions, since the first also connects and any may meet a busy moment.
    pub fn measure(client: &BaseConsumer<impl ConsumerContext>, topic: &str) -> Self {
        let round_trips = (0..5).map_while(|_| {
            let began = Instant::now();
            client.fetch_metadata(Some(topic), QUERY_TIMEOUT).is_ok().then(|| began.elapsed())
        });
        round_trips.min().map_or(Self::NEAR, Self::of)
    }

    fn of(round_trip: Duration) -> Self {
        Self((round_trip.div_duration_f32(NEAR) as usize).clamp(1, FARTHEST))
    }

    pub fn scale(self, near: usize) -> usize {
        near * self.0
    }
}

/// The size of the next transaction. It starts small, and grows only as far as the link has shown that it can.
pub struct BatchSize {
    pub bytes: usize,
    most: usize,
}

impl BatchSize {
    pub fn new(distance: Distance) -> Self {
        Self { bytes: NEAR_BATCH_BYTES, most: distance.scale(NEAR_BATCH_BYTES) }
    }

    pub fn note_commit(&mut self, bytes: usize, took: Duration) {
        let in_time = bytes as f32 * LONGEST_COMMIT.div_duration_f32(took);
        self.bytes = (in_time as usize).clamp(NEAR_BATCH_BYTES, self.most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size that transactions settle at, in MiB, if each takes ten round trips and its time on the wire.
    fn settled(round_trip_ms: u64, mib_per_second: f64) -> usize {
        let round_trip = Duration::from_millis(round_trip_ms);
        let mut size = BatchSize::new(Distance::of(round_trip));
        for _ in 0..10 {
            let on_the_wire = Duration::from_secs_f64(size.bytes as f64 / 1_048_576.0 / mib_per_second);
            size.note_commit(size.bytes, 10 * round_trip + on_the_wire);
        }
        size.bytes >> 20
    }

    #[test]
    fn transactions_grow_for_distant_brokers_but_not_past_what_the_link_carries_in_time() {
        assert_eq!(settled(1, 1000.0), 4);
        assert_eq!(settled(40, 1000.0), 40);
        assert_eq!(settled(40, 10.0), 10);
        assert_eq!(settled(40, 1.0), 4);
    }
}
