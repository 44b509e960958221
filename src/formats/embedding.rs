//! The embedding model of the `rotwatch` command, which its readers hand to the core with each text.

use std::sync::OnceLock;

use crate::scoring::digest::Embedder;

/// Set at most once, before any text is read. Sketches from two models couldn't be compared.
pub static MODEL: OnceLock<Box<Embedder>> = OnceLock::new();

pub fn model() -> Option<&'static Embedder> {
    MODEL.get().map(Box::as_ref)
}
