//! A topic's identity, which tells it from an earlier topic of the same name.
//!
//! The `rdkafka` crate doesn't wrap `DescribeTopics`, so this file calls librdkafka itself.

use std::ffi::{CString, c_int};
use std::fmt;
use std::num::NonZeroU128;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rdkafka::ClientContext;
use rdkafka::bindings as c;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use serde::{Deserialize, Serialize};

/// It prints as Kafka's own tools print it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicId(pub(super) NonZeroU128);

impl TopicId {
    /// Whether a topic is known to be another than it was.
    pub(super) fn is_replaced(then: Option<Self>, now: Option<Self>) -> bool {
        then.zip(now).is_some_and(|(then, now)| then != now)
    }
}

impl fmt::Display for TopicId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&URL_SAFE_NO_PAD.encode(self.0.get().to_be_bytes()))
    }
}

/// None if the brokers give no ids, as before Kafka 2.8.
pub(super) fn fetch(
    client: &Client<impl ClientContext>,
    topic: &str,
    timeout: Duration,
) -> KafkaResult<Option<TopicId>> {
    let (name, millis) = (CString::new(topic)?, timeout.as_millis() as c_int);
    // SAFETY: the client outlives the call, librdkafka copies the arguments, and each object that is
    // made here is destroyed once, after its last use. The request's own timeout ends the poll.
    unsafe {
        let client = client.native_ptr();
        let queue = c::rd_kafka_queue_new(client);
        let topics = c::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let options =
            c::rd_kafka_AdminOptions_new(client, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        c::rd_kafka_AdminOptions_set_request_timeout(options, millis, std::ptr::null_mut(), 0);
        c::rd_kafka_DescribeTopics(client, topics, options, queue);
        let event = c::rd_kafka_queue_poll(queue, 2 * millis);
        let id = if event.is_null() { Err(RDKafkaErrorCode::OperationTimedOut) } else { id_in(event) };
        c::rd_kafka_event_destroy(event);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_TopicCollection_destroy(topics);
        c::rd_kafka_queue_destroy(queue);
        id.map_err(KafkaError::AdminOp)
    }
}

/// # Safety
/// `event` must be a live answer to `DescribeTopics` for one topic.
unsafe fn id_in(event: *mut c::rd_kafka_event_t) -> Result<Option<TopicId>, RDKafkaErrorCode> {
    // SAFETY: every pointer is owned by `event`, and the list is read only within its count.
    unsafe {
        match c::rd_kafka_event_error(event).into() {
            RDKafkaErrorCode::NoError => {}
            code => return Err(code),
        }
        let (result, mut count) = (c::rd_kafka_event_DescribeTopics_result(event), 0);
        let topics = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count == 0 {
            return Ok(None);
        }
        match c::rd_kafka_error_code(c::rd_kafka_TopicDescription_error(*topics)).into() {
            RDKafkaErrorCode::NoError => {}
            code => return Err(code),
        }
        let id = c::rd_kafka_TopicDescription_topic_id(*topics);
        let high = c::rd_kafka_Uuid_most_significant_bits(id) as u64;
        let low = c::rd_kafka_Uuid_least_significant_bits(id) as u64;
        Ok(NonZeroU128::new(u128::from(high) << 64 | u128::from(low)).map(TopicId))
    }
}
