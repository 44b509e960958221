//! Reads the body of a refused request to its end.

use std::time::Duration;

use axum::body::{Body, Bytes};
use http_body_util::BodyExt as _;
use tokio::time::timeout;

use crate::domain::limits::REQUEST_BYTES;

const DEADLINE: Duration = Duration::from_secs(10);

/// Most clients read no answer until they have sent everything, and would see a refusal as a broken pipe.
pub async fn discard(mut body: Body) {
    let mut left = 2 * REQUEST_BYTES;
    let to_the_end = async {
        while left > 0
            && let Some(Ok(frame)) = body.frame().await
        {
            left = left.saturating_sub(frame.data_ref().map_or(0, Bytes::len));
        }
    };
    _ = timeout(DEADLINE, to_the_end).await;
}
