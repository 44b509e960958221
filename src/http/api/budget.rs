//! Bounds on the requests in flight: their number, and the memory that they hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use axum::Extension;
use axum::body::{Body, Bytes, HttpBody as _};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use tokio::sync::Semaphore;

use super::ApiError;
use super::discard::discard;
use crate::http::server::Connection;

/// With less, a request of the largest size could never be taken.
const LEAST_MB: usize = 320;
/// The last eighth of each pool is kept for charges up to this size, so that large requests can't
/// shut out small ones.
const SMALL_BYTES: usize = 1 << 20;
/// An answer this small is bounded well enough by the number of connections.
const UNCOUNTED_ANSWER_BYTES: u64 = 16 << 10;
/// A query's memory isn't known until it has run, so few run at once.
const QUERIES: usize = 8;
const QUERY_WAIT: Duration = Duration::from_secs(5);

/// The pools are apart so that bodies that are still arriving can't keep one that has arrived from
/// being decoded.
pub struct Budget {
    pub bodies: Arc<Pool>,
    pub decoding: Arc<Pool>,
    answers: Arc<Pool>,
    requests: Arc<Semaphore>,
    most_requests: usize,
    threads: Semaphore,
}

impl Budget {
    pub fn new(memory_mb: usize, most_requests: usize) -> Result<Arc<Self>> {
        ensure!(memory_mb >= LEAST_MB, "http.memory_mb must be at least {LEAST_MB}");
        let eighth = memory_mb.saturating_mul(1 << 20) / 8;
        let pool = |purpose, eighths| Arc::new(Pool { purpose, size: eighth * eighths, used: 0.into() });
        Ok(Arc::new(Self {
            bodies: pool("request bodies", 2),
            decoding: pool("decoding", 5),
            answers: pool("unread answers", 1),
            requests: Semaphore::new(most_requests).into(),
            most_requests,
            threads: Semaphore::new(2 * std::thread::available_parallelism()?.get()),
        }))
    }

    /// Runs long computation without holding up other requests, on a bounded number of threads.
    pub async fn compute<T>(&self, work: impl FnOnce() -> T) -> T {
        let _turn = self.threads.acquire().await;
        tokio::task::block_in_place(work)
    }
}

pub struct Pool {
    purpose: &'static str,
    size: usize,
    used: AtomicUsize,
}

impl Pool {
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, ApiError> {
        let mut charge = Charge { pool: Arc::clone(self), bytes: 0 };
        charge.raise_to(bytes).map(|()| charge)
    }
}

/// A part of a pool, which is given back when this is dropped.
pub struct Charge {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Charge {
    pub fn raise_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let Pool { purpose, size, used } = &*self.pool;
        let ceiling = if bytes <= SMALL_BYTES { *size } else { size - size / 8 };
        let limit = || format!("the {} MiB that http.memory_mb allows for {purpose}", ceiling >> 20);
        if bytes > ceiling {
            let cause = format!("this needs {} MiB, over {}: split it up", bytes.div_ceil(1 << 20), limit());
            return Err(ApiError(StatusCode::PAYLOAD_TOO_LARGE, cause));
        }
        let more = bytes.saturating_sub(self.bytes);
        used.fetch_update(Relaxed, Relaxed, |used| Some(used + more).filter(|used| *used <= ceiling))
            .map_err(|_| ApiError::busy(format!("{} are in use", limit())))?;
        self.bytes += more;
        Ok(())
    }

    /// Keeps the charge for as long as anyone holds the bytes.
    pub fn cover(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Covered<T> {
            bytes: T,
            _charge: Charge,
        }
        impl<T: AsRef<[u8]>> AsRef<[u8]> for Covered<T> {
            fn as_ref(&self) -> &[u8] {
                self.bytes.as_ref()
            }
        }
        Bytes::from_owner(Covered { bytes, _charge: self })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.pool.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// Counts a request, and runs it to its end even if its client leaves: what it has queued for a
/// store stays charged, and its events aren't cut off half way.
pub async fn admit(
    State(budget): State<Arc<Budget>>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let Ok(permit) = Arc::clone(&budget.requests).try_acquire_owned() else {
        discard(request.into_body()).await;
        let most = budget.most_requests;
        return Err(ApiError::busy(format!("{most} requests are in flight, the most for this file limit")));
    };
    let busy = connection.busy();
    let task = tokio::spawn(async move {
        let _held = (busy, permit);
        next.run(request).await
    });
    task.await.map_err(|error| ApiError(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// Routes that take turns to build their answers.
#[derive(Clone)]
pub struct QueryQueue {
    budget: Arc<Budget>,
    turns: Arc<Semaphore>,
}

impl QueryQueue {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: Arc::clone(budget), turns: Semaphore::new(QUERIES).into() }
    }

    /// Runs a query in its turn, and charges its answer until the client has read it.
    pub async fn run(State(queue): State<Self>, request: Request, next: Next) -> Result<Response, ApiError> {
        let _turn = tokio::time::timeout(QUERY_WAIT, queue.turns.acquire())
            .await
            .map_err(|_| ApiError::busy(format!("{QUERIES} queries are running, the most at once")))?;
        let (head, body) = next.run(request).await.into_parts();
        let Some(size) = body.size_hint().exact().filter(|size| *size > UNCOUNTED_ANSWER_BYTES) else {
            return Ok(Response::from_parts(head, body));
        };
        let charge = queue.budget.answers.charge(size as usize)?;
        let bytes = axum::body::to_bytes(body, usize::MAX).await;
        // A copy, since the buffer that it was written in may be twice its size.
        let bytes = bytes.map_err(|error| ApiError::unavailable(anyhow!(error)))?.to_vec();
        Ok(Response::from_parts(head, Body::from(charge.cover(bytes))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_charges_leave_room_for_small_ones_and_are_given_back() {
        let pool = &Budget::new(512, 1).unwrap().answers;
        let refusal = |bytes| pool.charge(bytes).err().map(|error| error.0.as_u16());
        let held = pool.charge(56 << 20).unwrap().cover([0]);
        assert_eq!([refusal(57 << 20), refusal(2 << 20), refusal(1 << 20)], [Some(413), Some(429), None]);
        drop(held);
        assert_eq!(refusal(56 << 20), None);
    }
}
