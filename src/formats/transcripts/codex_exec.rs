//! The output of `codex exec --json`, which is recognized only to say why it can't be scored.

use serde_json::Value;

use super::transcript::{Format, Transcript};
use crate::formats::codec::BadRecord;

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    is_start(record).then(|| Box::new(CodexExec) as _)
}

fn is_start(record: &Value) -> bool {
    record["type"] == "thread.started" && record.get("thread_id").is_some()
}

struct CodexExec;

impl Format for CodexExec {
    fn record(&mut self, record: &Value, _out: &mut Transcript) -> Result<(), BadRecord> {
        let why = "`codex exec --json` prints running totals, and not the context's size: \
                   give this thread's rollout, from ~/.codex/sessions";
        if is_start(record) { Err(BadRecord::new(why)) } else { Ok(()) }
    }
}
