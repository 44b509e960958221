//! What a tool call does to a context.

use smallvec::smallvec;

use super::tool_ids::numbered;
use super::window::Bucket;
use super::{Activity, Chunk, Context, Identity};
use crate::domain::event::ToolCall;
use crate::domain::units::Timestamp;
use crate::scoring::settings::Scoring;

impl Context {
    pub(super) fn tool_call(&mut self, call: &ToolCall, at: Timestamp, copied: bool, scoring: &Scoring) {
        let tool = Identity::tool_number(&mut self.identity, &call.tool);
        let mark = self.claim_id(call, tool, at);
        let Activity { size, ledger, generation, repeats, window, clock, turn, .. } = &mut self.activity;
        let known = call.call_id.as_deref().and_then(|id| self.chunks.find(id));
        let counted = known.filter(|chunk| chunk.tool.is_some()).map(|chunk| chunk.tokens);
        if counted.is_none() {
            ledger.tool_calls += 1;
            ledger.copied_tool_calls += u32::from(copied);
            if at >= size.as_of {
                size.say(call.argument_tokens);
                turn.mid_task = Some(true);
            }
            if at >= generation.began_at {
                generation.tool_calls += 1;
                if let Some(errors) = &mut generation.errors_since_flag {
                    *errors = if call.error { *errors + 1 } else { 0 };
                }
                repeats.record(call, generation.active_ms);
            }
        }
        let returned = call.result_tokens - counted.unwrap_or_default();
        let counts = Bucket {
            tool_calls: counted.is_none().into(),
            tool_errors: (counted.is_none() && call.error).into(),
            by_tool: smallvec![(tool, returned)],
            ..Bucket::at(at)
        };
        window.count(counts, clock.now, scoring.window_seconds);
        let id = call.call_id.clone().unwrap_or_else(|| numbered(ledger.tool_calls));
        if !call.error {
            call.files_written.iter().for_each(|file| self.chunks.overwrite(*file, at, scoring));
        }
        let chunk = Chunk::of_result(id, call, tool, at, &self.identity, scoring);
        self.add(Chunk { call: Some(mark), ..chunk }, scoring);
        if !copied {
            self.count_for_tool(tool, returned);
        }
    }
}
