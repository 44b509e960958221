//! `POST /v1/events`. As on Kafka, a bad event is named and its neighbours are processed.

use std::iter::{Enumerate, Flatten};
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::budget::{Budget, Charge};
use super::{ApiError, Intake, body, cost};
use crate::domain::event::Event;
use crate::domain::limits;
use crate::formats::codec::json_stream::Records;
use crate::formats::codec::{self, BadRecord};
use crate::formats::embedding;
use crate::observe::Counter;

/// So that a request full of noise gets a small answer.
const REJECTIONS_LISTED: usize = 1000;
/// A request is decoded and stored in batches that take about this much memory: thousands of events.
const BATCH_COST: usize = 64 << 20;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Receipt {
    pub accepted: usize,
    pub rejected: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<Rejection>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rejection {
    pub line: usize,
    /// The event's position in the request, from 0. An array may be all on one line.
    pub index: usize,
    pub field: Option<String>,
    pub message: String,
}

impl Receipt {
    fn reject(&mut self, (line, index): (usize, usize), why: BadRecord) {
        self.rejected += 1;
        if self.errors.len() < REJECTIONS_LISTED {
            self.errors.push(Rejection { line, index, message: why.to_string(), field: why.field });
        }
    }
}

/// Takes an event, an array of them, or one on each line.
#[utoipa::path(
    post, path = "/v1/events", operation_id = "sendEvents", security(("ingest_token" = []), ()),
    request_body(content(
        (ref("#/components/schemas/Events") = "application/json"), (String = "application/x-ndjson"),
    )),
    responses((status = 200, description = "Every event is safe.", body = ref("#/components/schemas/Receipt"))),
)]
pub async fn receive(
    State(intake): State<Arc<Intake>>,
    request: Request,
) -> Result<(StatusCode, Json<Receipt>), ApiError> {
    let body = body::read(&intake.budget, request).await?;
    let (mut reader, _charge) = Reader::new(&intake.budget, &body, BATCH_COST).await?;
    while !reader.is_done {
        let events = intake.budget.compute(|| reader.next_batch()).await;
        reader.send(&intake, events).await?;
    }
    Ok(reader.finish(&intake))
}

/// Decodes a body's events, and keeps account of what became of them.
pub struct Reader<'a> {
    records: Enumerate<Flatten<Records<&'a [u8]>>>,
    is_done: bool,
    batch_cost: usize,
    /// The line and the index of each event in the latest batch.
    places: Vec<(usize, usize)>,
    receipt: Receipt,
}

impl<'a> Reader<'a> {
    /// The charge covers every batch, so a request is refused before any of it is taken.
    pub async fn new(budget: &Budget, body: &'a [u8], batch_cost: usize) -> Result<(Self, Charge), ApiError> {
        if body.trim_ascii().is_empty() {
            let cause = "the body is empty: send an event, an array of them, or one on each line";
            return Err(ApiError::bad_request(cause));
        }
        // Reading from memory can't fail.
        let records = || Records::new(body).flatten();
        // Splitting copies a line and a record, each of which may be the whole body.
        let splitting = 2 * body.len();
        let mut charge = budget.decoding.charge(splitting)?;
        let add = |(total, largest): (usize, usize), cost| (total + cost, largest.max(cost));
        let (total, largest) =
            budget.compute(|| records().map(|it| record_cost(&it.bytes)).fold((0, 0), add)).await;
        charge.raise_to(splitting + total.min(batch_cost.saturating_add(largest)))?;
        let (records, receipt) = (records().enumerate(), Receipt::default());
        Ok((Self { records, is_done: false, batch_cost, places: Vec::new(), receipt }, charge))
    }

    pub fn next_batch(&mut self) -> Vec<Event> {
        let (mut events, mut cost) = (Vec::new(), 0);
        self.places.clear();
        while cost < self.batch_cost {
            let Some((index, record)) = self.records.next() else {
                self.is_done = true;
                break;
            };
            cost += record_cost(&record.bytes);
            match codec::decode_json_event(&record.bytes, embedding::model()) {
                Ok(event) => {
                    self.places.push((record.line, index));
                    events.push(event);
                }
                Err(why) => self.receipt.reject((record.line, index), why),
            }
        }
        events
    }

    pub fn has_rejected(&self) -> bool {
        self.receipt.rejected > 0
    }

    /// Stores the latest batch.
    pub(super) async fn send(&mut self, intake: &Intake, events: Vec<Event>) -> Result<(), ApiError> {
        if events.is_empty() {
            return Ok(());
        }
        let refused = intake.ingest.send(events).await.map_err(|error| match self.receipt.accepted {
            0 => ApiError::unavailable(error),
            safe => ApiError::unavailable(error.context(format!("only the first {safe} events are safe"))),
        })?;
        self.record(refused);
        Ok(())
    }

    /// Notes that the latest batch is stored, but for those that were refused.
    pub fn record(&mut self, refused: Vec<(usize, String)>) {
        self.receipt.accepted += self.places.len() - refused.len();
        for (position, cause) in refused {
            self.receipt.reject(self.places[position], BadRecord::new(cause));
        }
    }

    pub(super) fn finish(self, intake: &Intake) -> (StatusCode, Json<Receipt>) {
        let mut receipt = self.receipt;
        intake.stats.add(Counter::Rejected, receipt.rejected as u64);
        receipt.errors.sort_by_key(|rejection| rejection.index);
        receipt.error = receipt.errors.first().map(|first| format!("line {}: {}", first.line, first.message));
        (if receipt.rejected == 0 { StatusCode::OK } else { StatusCode::BAD_REQUEST }, Json(receipt))
    }
}

/// A record that is over the limit is rejected unread.
fn record_cost(record: &[u8]) -> usize {
    if record.len() > limits::EVENT_BYTES { 0 } else { cost::EVENT_BYTES + cost::of_json(record) }
}
