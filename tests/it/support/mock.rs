use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};

#[derive(Clone)]
pub struct Request {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// An HTTP server on loopback that remembers what it was asked.
pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    _runtime: tokio::runtime::Runtime,
}

impl Mock {
    /// `answer` gives the body for a path, or None for a 404.
    pub fn new(answer: fn(&str) -> Option<&'static str>) -> Self {
        let (runtime, requests) = (tokio::runtime::Runtime::new().unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (url, log) = (format!("http://{}", listener.local_addr().unwrap()), Arc::clone(&requests));
        let router = axum::Router::new().fallback(async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            log.lock().unwrap().push(Request { path: uri.path().into(), headers, body });
            answer(uri.path()).ok_or(StatusCode::NOT_FOUND)
        });
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { url, requests, _runtime: runtime }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}
