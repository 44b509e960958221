//! HTTP: the routes that the daemon serves, and the clients for a daemon and for the model hub.

pub mod api;
pub mod client;
mod dashboard;
pub mod forget;
pub mod hub;
pub mod ingest;
pub mod mcp;
pub mod server;
