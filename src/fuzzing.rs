//! What the targets in `fuzz/` check. A panic is a finding.

use std::sync::{Arc, LazyLock};

use crate::config::Config;
use crate::formats::codec::{self, Encoding};
use crate::formats::item::Item;
use crate::formats::reader::Reader;
use crate::formats::transcripts::FIXED_TIME;
use crate::scoring::engine::{Applied, Engine, Restore, Rules};

static RULES: LazyLock<Arc<Rules>> =
    LazyLock::new(|| Config::load(None, []).and_then(|config| config.rules()).unwrap().into());

/// Whatever is read from a Kafka record can be sent again, and reads back the same.
pub fn record(bytes: &[u8]) {
    if let Ok(event) = codec::decode_event(bytes) {
        for encoding in [Encoding::Json, Encoding::Avro] {
            assert_eq!(codec::decode_event(&encoding.event(&event)).as_ref(), Ok(&event));
        }
    }
}

/// Whatever is read from a file can be scored, reported, stored and restored.
pub fn file(bytes: &[u8]) {
    let mut engine = Engine::new(Arc::clone(&RULES));
    for item in Reader::new(bytes, "file").flatten() {
        if let Item::Event { event, .. } = item
            && let Ok(Applied::Reported(report)) = engine.apply(&event, FIXED_TIME, true)
        {
            assert_eq!(codec::decode_report(&Encoding::Json.report(&report)), Ok(*report));
        }
    }
    let mut restore = Restore::default();
    engine
        .take_changes()
        .iter()
        .for_each(|change| restore.take(&change.key, change.value.as_deref()).unwrap());
    assert_eq!(Engine::restore(Arc::clone(&RULES), restore).unwrap().session_count(), engine.session_count());
}

/// Any name can be looked up, and one that reaches the hub's URL is plain.
pub fn model_name(bytes: &[u8]) {
    let name = String::from_utf8_lossy(bytes);
    crate::scoring::models::same(&name, "gpt-4o");
    assert!(
        crate::http::hub::repository(&name).is_none_or(|repo| !repo.contains(['?', '#', '%', '@', '\\']))
    );
}
