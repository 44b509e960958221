//! Providers' usage objects. The shape decides how one is read, never the model's name.

use serde_json::Value;

use super::BadRecord;
use super::value::Field;
use crate::domain::event::Usage;
use crate::domain::limits;
use crate::domain::units::Tokens;

/// Prompt counts that always include the cached part: OpenAI's chat API and its gateways, Gemini, Ollama.
const WHOLE_PROMPT: &[&str] = &[
    "prompt_tokens",
    "promptTokens",
    "promptTokenCount",
    "prompt_token_count",
    "prompt_eval_count",
    "total_input_tokens",
    "inputTokens.total",
];
/// Prompt counts that include it or not, depending on how the cache is spelled beside them.
const INPUT: &[&str] = &["input_tokens", "inputTokens", "input", "tokens.input_tokens"];

/// Cache counts that come on top of `INPUT`: Anthropic, Bedrock Converse, Claude Code's telemetry, pi, OpenCode.
const EXTRA_READS: &[&str] = &[
    "cache_read_input_tokens",
    "cacheReadInputTokens",
    "cacheReadInputTokenCount",
    "cacheRead",
    "cache.read",
];
const EXTRA_WRITES: &[&str] = &[
    "cache_creation_input_tokens",
    "cache_creation_tokens",
    "cacheCreationInputTokens",
    "cacheWriteInputTokens",
    "cacheWriteInputTokenCount",
    "cacheWrite",
    "cache.write",
];

/// Cache counts that are a part of the prompt count.
const INCLUDED_READS: &[&str] = &[
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "input_token_details.cache_read",
    "inputTokenDetails.cacheReadTokens",
    "cachedContentTokenCount",
    "cached_content_token_count",
    "cached_input_tokens",
    "cachedInputTokens",
    "prompt_cache_hit_tokens",
    "cache_read_tokens",
    "total_cached_tokens",
    "cached_tokens",
    "inputTokens.cacheRead",
];
const INCLUDED_WRITES: &[&str] = &[
    "prompt_tokens_details.cache_write_tokens",
    "input_token_details.cache_creation",
    "inputTokenDetails.cacheWriteTokens",
    "cache_write_input_tokens",
    "cache_write_tokens",
    "input_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_input_tokens",
    "inputTokens.cacheWrite",
];

/// LangChain sets the total of the writes to 0 where it has them by lifetime.
const BRIEF_WRITES: &[&str] = &["input_token_details.ephemeral_5m_input_tokens"];
/// The part of the writes that is kept for an hour.
const HOUR_WRITES: &[&str] = &[
    "cache_creation.ephemeral_1h_input_tokens",
    "prompt_tokens_details.cache_creation_token_details.ephemeral_1h_input_tokens",
    "input_token_details.ephemeral_1h_input_tokens",
    "cache_write_1h_tokens",
    "cacheWrite1h",
];

const OUTPUT: &[&str] = &[
    "completion_tokens",
    "completionTokens",
    "output_tokens",
    "outputTokens",
    "candidatesTokenCount",
    "candidates_token_count",
    "eval_count",
    "total_output_tokens",
    "outputTokens.total",
    "tokens.output_tokens",
    "output",
];
const INCLUDED_REASONING: &[&str] = &[
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
    "output_token_details.reasoning",
    "reasoning_output_tokens",
    "reasoningTokens",
    "reasoning_tokens",
    "output_tokens_details.thinking_tokens",
    "outputTokenDetails.reasoningTokens",
    "outputTokens.reasoning",
    "reasoning",
];
/// Gemini counts its thoughts apart from its answer.
const EXTRA_REASONING: &[&str] = &["thoughtsTokenCount", "thoughts_token_count", "total_thought_tokens"];
/// What Gemini's own tools gave the model. It is paid for as input, and doesn't stay in the context.
const TOOL_PROMPT: &[&str] =
    &["toolUsePromptTokenCount", "tool_use_prompt_token_count", "total_tool_use_tokens"];
/// The tools that the server ran within the call: Anthropic and OpenRouter, then xAI.
const SERVER_SEARCHES: &[&str] = &["server_tool_use.web_search_requests", "num_server_side_tools_used"];
const SERVER_FETCHES: &[&str] = &["server_tool_use.web_fetch_requests"];
const TOTAL: &[&str] = &["total_tokens", "totalTokens", "total"];

pub fn read(usage: &Value) -> Result<Usage, BadRecord> {
    let mut passes = usage["iterations"].as_array().into_iter().flatten();
    // Anthropic's totals add up a server-side loop, whose last pass is the context. An advisor has its own.
    let Some(last) =
        passes.rfind(|pass| matches!(pass["type"].as_str(), Some("message" | "fallback_message")))
    else {
        return counts(usage);
    };
    let (totals, last) = (counts(usage)?, counts(last)?);
    if totals.input_tokens > last.input_tokens {
        return Ok(Usage { context_tokens: Some(last.input_tokens), ..totals });
    }
    Ok(Usage { reasoning_tokens: totals.reasoning_tokens.max(last.reasoning_tokens), ..last })
}

/// What OpenRouter charged. With the caller's own provider key that is only its fee.
pub fn cost(usage: &Value) -> Option<f64> {
    let is_whole = |dollars: &f64| *dollars > 0.0 && *dollars <= 1e6 && usage["is_byok"] != true;
    usage["cost"].as_f64().filter(is_whole)
}

fn counts(usage: &Value) -> Result<Usage, BadRecord> {
    let usage = ["usageMetadata", "usage_metadata"].iter().find_map(|key| usage.get(key)).unwrap_or(usage);

    let largest = |paths: &[&str]| {
        let mut largest = None;
        for path in paths {
            let value = path.split('.').fold(usage, |value, key| &value[key]);
            // One provider's count is another's group of counts.
            let value = if value.is_object() { &Value::Null } else { value };
            let count = Field { name: path, value }.tokens();
            largest = largest.max(count.map_err(|bad| BadRecord::at(format!("usage.{path}"), bad.problem))?);
        }
        Ok::<_, BadRecord>(largest)
    };
    let count = |paths| largest(paths).map(Option::unwrap_or_default);
    let (whole, input) = (largest(WHOLE_PROMPT)?, largest(INPUT)?);
    let Some(prompt) = whole.max(input) else {
        let expected =
            "expected an object with a prompt count, such as input_tokens, prompt_tokens or promptTokenCount";
        return Err(BadRecord::at("usage", expected));
    };
    let [mut extra_reads, extra_writes] = [count(EXTRA_READS)?, count(EXTRA_WRITES)?];
    let [mut included_reads, included_writes] = [count(INCLUDED_READS)?, count(INCLUDED_WRITES)?];
    // Claude Code's telemetry has our spelling for reads, and Anthropic's meaning.
    if usage.get("cache_creation_tokens").is_some() {
        extra_reads = extra_reads.max(std::mem::take(&mut included_reads));
    }
    let hour_writes = count(HOUR_WRITES)?;
    let included_writes =
        largest(BRIEF_WRITES)?.map_or(included_writes, |brief| included_writes.max(brief + hour_writes));
    let (reads, writes) = (included_reads.max(extra_reads), included_writes.max(extra_writes));
    let (cached, output, total) = (reads + writes, count(OUTPUT)?, largest(TOTAL)?);

    // Gateways mix spellings, so the evidence that the prompt count is already whole is weighed.
    let said_to_be_whole = whole.is_some_and(|whole| input != Some(whole))
        || included_reads + included_writes > Tokens::ZERO
        || total == Some(prompt + output);
    let proven_partial = prompt < cached || total == Some(prompt + cached + output);
    let is_whole = said_to_be_whole && !proven_partial;

    let thoughts = count(EXTRA_REASONING)?;
    let reasoning = count(INCLUDED_REASONING)?;
    let (context, from_tools) = (if is_whole { prompt } else { prompt + cached }, count(TOOL_PROMPT)?);
    // Some providers spell reasoning as a part of the output, and leave it out.
    let is_apart = reasoning > output || total == Some(context + output + reasoning);
    checked(Usage {
        input_tokens: context + from_tools,
        context_tokens: (from_tools > Tokens::ZERO).then_some(context),
        cache_read_tokens: reads,
        cache_write_tokens: writes,
        cache_write_1h_tokens: hour_writes.min(writes),
        output_tokens: output + thoughts + if is_apart { reasoning } else { Tokens::ZERO },
        reasoning_tokens: reasoning + thoughts,
        server_tool_calls: (count(SERVER_SEARCHES)? + count(SERVER_FETCHES)?).0 as u32,
    })
}

/// Counts from any source, made whole and held to the limit.
pub fn checked(usage: Usage) -> Result<Usage, BadRecord> {
    let (usage, limit) = (usage.made_whole(), Tokens(limits::TOKENS));
    if usage.input_tokens.max(usage.output_tokens) > limit {
        return Err(BadRecord::at("usage", format!("its counts add up to more than {limit}")));
    }
    Ok(usage)
}
