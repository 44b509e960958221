//! Accepts connections, and bounds their number, their buffers and the time that they may idle.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::map_request;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

const MOST_CONNECTIONS: u64 = 4096;
/// Files left for the stores, the brokers and the runtime.
const OTHER_FILES: u64 = 256;
/// For a new connection to send its request's headers.
const FIRST_REQUEST: Duration = Duration::from_secs(10);
/// From when an answer is ready: to read it, and to send the next request's headers.
const NEXT_REQUEST: Duration = Duration::from_secs(30);
/// For a connection that is closing to say so, and for a failure to accept to pass.
const GRACE: Duration = Duration::from_secs(1);
/// Also the limit on a request's headers.
const READ_BUFFER_BYTES: u32 = 32 << 10;
/// The kernel would otherwise hold megabytes for each client that doesn't read.
const SEND_BUFFER_BYTES: u32 = 64 << 10;
const HTTP2_WINDOW_BYTES: u32 = 256 << 10;
const HTTP2_STREAMS: u32 = 64;

pub struct Server {
    listener: TcpListener,
    connections: usize,
}

impl Server {
    pub async fn bind(address: &str) -> io::Result<Self> {
        let mut listener = Err(io::Error::other("the name has no address"));
        for address in tokio::net::lookup_host(address).await? {
            listener = listener.or_else(|_| listen(address));
        }
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let connections = (files - OTHER_FILES.min(files / 2)).min(MOST_CONNECTIONS) as usize;
        Ok(Self { listener: listener?, connections })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Fewer than the connections, so that one can always be closed to let a probe in.
    pub fn most_requests(&self) -> usize {
        self.connections * 3 / 4
    }

    /// Serves HTTP/1 and HTTP/2 until `stop`, and then finishes the requests that are under way.
    pub async fn run(self, router: Router, stop: CancellationToken) {
        let (mut tasks, mut open) = (JoinSet::new(), HashMap::new());
        while let Some(accepted) = stop.run_until_cancelled(self.listener.accept()).await {
            while let Some(ended) = tasks.try_join_next_with_id() {
                open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
            let stream = match accepted {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    tracing::warn!("can't accept a connection: {error}");
                    sleep(GRACE).await;
                    continue;
                }
            };
            let connection = Connection::new();
            let task = tasks.spawn(serve(stream, router.clone(), connection.clone(), stop.clone()));
            let newest = task.id();
            open.insert(newest, (connection, task));
            if open.len() > self.connections {
                let older = open.iter().filter(|(id, _)| **id != newest).map(|(_, entry)| entry);
                let idle = older.filter_map(|(connection, task)| Some((connection.idle_since()?, task)));
                idle.min_by_key(|(since, _)| *since).inspect(|(_, task)| task.abort());
                if let Some(ended) = tasks.join_next_with_id().await {
                    open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                }
            }
        }
        drop(self.listener);
        while tasks.join_next().await.is_some() {}
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.bind(address)?;
    socket.listen(MOST_CONNECTIONS as u32)
}

async fn serve(stream: TcpStream, router: Router, connection: Connection, stop: CancellationToken) {
    let shared = connection.clone();
    let service = Router::new().fallback_service(router).layer(map_request(move |mut request: Request| {
        shared.lock().restart(NEXT_REQUEST);
        request.extensions_mut().insert(shared.clone());
        std::future::ready(request)
    }));
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(READ_BUFFER_BYTES as usize);
    builder
        .http2()
        .max_header_list_size(READ_BUFFER_BYTES)
        .max_concurrent_streams(HTTP2_STREAMS)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES);
    let mut serving = pin!(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
    let patience = tokio::select! {
        _ = &mut serving => return,
        () = connection.expired() => GRACE,
        () = stop.cancelled() => NEXT_REQUEST,
    };
    serving.as_mut().graceful_shutdown();
    _ = timeout(patience, serving).await;
}

/// Each request has its connection as an extension.
#[derive(Clone)]
pub struct Connection(Arc<Mutex<Activity>>);

struct Activity {
    requests: usize,
    since: Instant,
    patience: Duration,
}

impl Activity {
    fn restart(&mut self, patience: Duration) {
        (self.since, self.patience) = (Instant::now(), patience);
    }
}

/// Until this is dropped, its connection is neither timed out nor closed to make room.
pub struct Busy(Connection);

impl Connection {
    fn new() -> Self {
        Self(Arc::new(Activity { requests: 0, since: Instant::now(), patience: FIRST_REQUEST }.into()))
    }

    pub fn busy(&self) -> Busy {
        self.lock().requests += 1;
        Busy(self.clone())
    }

    fn lock(&self) -> MutexGuard<'_, Activity> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn idle_since(&self) -> Option<Instant> {
        let activity = self.lock();
        (activity.requests == 0).then_some(activity.since)
    }

    async fn expired(&self) {
        loop {
            let deadline = self.idle_since().unwrap_or_else(Instant::now) + self.lock().patience;
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = self.0.lock();
        activity.requests -= 1;
        activity.restart(NEXT_REQUEST);
    }
}
