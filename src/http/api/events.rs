//! `POST /v1/events`. As on Kafka, a bad event is named and its neighbours are processed.

use std::sync::Arc;

use anyhow::Result;
use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Problem;
use crate::domain::event::Event;
use crate::domain::limits;
use crate::formats::codec::json_stream::Records;
use crate::formats::codec::{self, BadRecord};
use crate::http::ingest::Ingest;
use crate::observe::{Counter, Stats};

/// So that a request full of noise gets a small answer.
const REJECTIONS_LISTED: usize = 1000;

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

pub async fn receive(
    State((ingest, stats)): State<(Ingest, Arc<Stats>)>,
    body: Result<Bytes, BytesRejection>,
) -> Result<(StatusCode, Json<Receipt>), Problem> {
    let body = whole(body)?;
    let (places, events, mut receipt) = tokio::task::block_in_place(|| read(&body));
    if events.is_empty() && receipt.rejected == 0 && body.trim_ascii().is_empty() {
        return Err(Problem(
            StatusCode::BAD_REQUEST,
            "the body is empty: send an event, an array of them, or one on each line".into(),
        ));
    }
    let sent = ingest.send(events).await;
    let refused = sent.map_err(|error| Problem(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")))?;
    receipt.accepted = places.len() - refused.len();
    for (position, cause) in refused {
        receipt.reject(places[position], BadRecord::new(cause));
    }
    stats.add(Counter::Rejected, receipt.rejected as u64);
    receipt.errors.sort_by_key(|rejection| rejection.index);
    receipt.error = receipt.errors.first().map(|first| format!("line {}: {}", first.line, first.message));
    Ok((if receipt.rejected == 0 { StatusCode::OK } else { StatusCode::BAD_REQUEST }, Json(receipt)))
}

pub(super) fn whole(body: Result<Bytes, BytesRejection>) -> Result<Bytes, Problem> {
    body.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            Problem(status, format!("a request may have at most {} bytes", limits::REQUEST_BYTES))
        }
        status => Problem(status, rejection.body_text()),
    })
}

fn read(body: &[u8]) -> (Vec<(usize, usize)>, Vec<Event>, Receipt) {
    let (mut places, mut events, mut receipt) = (Vec::new(), Vec::new(), Receipt::default());
    // Reading from memory can't fail.
    for (index, record) in Records::new(body).flatten().enumerate() {
        match codec::decode_json_event(&record.bytes) {
            Ok(event) => {
                places.push((record.line, index));
                events.push(event);
            }
            Err(why) => receipt.reject((record.line, index), why),
        }
    }
    (places, events, receipt)
}
