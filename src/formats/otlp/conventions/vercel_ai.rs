//! The Vercel AI SDK's own spans. Those of its model calls have the GenAI attributes too.

use serde_json::json;

use super::{Convention, Entry, Ids, Operation, fill, genai};

pub const CONVENTION: Convention = Convention {
    knows: |entry| entry.get(&[OPERATION]).is_some(),
    read,
    ids,
    is_agent: |entry| {
        ["ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject"]
            .iter()
            .any(|run| entry.is(OPERATION, run))
    },
};

const OPERATION: &str = "ai.operationId";

fn read(entry: &Entry) -> Option<Operation> {
    match entry.text(&[OPERATION])?.rsplit('.').next()? {
        "doGenerate" | "doStream" => call(entry),
        "toolCall" => Some(tool(entry)),
        _ => None,
    }
}

fn call(entry: &Entry) -> Option<Operation> {
    let mut call = genai::call(entry)?;
    let usage = json!({
        "total_tokens": entry.get(&["ai.usage.totalTokens"]),
        "cache_read_tokens": entry.get(&["ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"]),
        "cache_write_tokens": entry.get(&["ai.usage.inputTokenDetails.cacheWriteTokens"]),
        "reasoning_tokens": entry.get(&["ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"]),
    });
    fill(&mut call.fields, &json!({"usage": usage}));
    Some(call)
}

fn tool(entry: &Entry) -> Operation {
    let fields = json!({
        "tool": entry.get(&["ai.toolCall.name"]),
        "call_id": entry.get(&["ai.toolCall.id"]),
        "arguments": entry.get(&["ai.toolCall.args", "ai.toolCall.input"]),
        "result": entry.get(&["ai.toolCall.result", "ai.toolCall.output"]),
        "error": entry.error().map(|_| true),
    });
    Operation::wrapped_tool(entry, fields)
}

fn ids(entry: &Entry) -> Ids {
    let session = ["sessionId", "session_id", "conversationId", "threadId", "chatId"];
    let session = session.map(|key| format!("ai.telemetry.metadata.{key}"));
    Ids {
        session: entry.text(&["gen_ai.conversation.id", "session.id"]).or_else(|| entry.text(&session)),
        name: entry.text(&["gen_ai.agent.name", "ai.telemetry.functionId"]),
        ..Ids::default()
    }
}
