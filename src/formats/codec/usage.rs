//! Providers' usage objects. The shape decides how one is read, never the model's name.

use serde_json::Value;

use super::BadRecord;
use super::value::Field;
use crate::domain::event::Usage;
use crate::domain::limits;
use crate::domain::units::Tokens;

/// Prompt counts that always include the cached part: OpenAI's chat API and its gateways, Gemini, Ollama.
const WHOLE_PROMPT: &[&str] =
    &["prompt_tokens", "promptTokens", "promptTokenCount", "prompt_token_count", "prompt_eval_count"];
/// Prompt counts that include it or not, depending on how the cache is spelled beside them.
const INPUT: &[&str] = &["input_tokens", "inputTokens"];

/// Cache counts that come on top of `INPUT`: Anthropic, Bedrock Converse, Claude Code's telemetry.
const EXTRA_READS: &[&str] = &["cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"];
const EXTRA_WRITES: &[&str] = &[
    "cache_creation_input_tokens",
    "cache_creation_tokens",
    "cacheCreationInputTokens",
    "cacheWriteInputTokens",
    "cacheWriteInputTokenCount",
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
];
const INCLUDED_WRITES: &[&str] = &[
    "prompt_tokens_details.cache_write_tokens",
    "input_token_details.cache_creation",
    "inputTokenDetails.cacheWriteTokens",
    "cache_write_input_tokens",
    "cache_write_tokens",
];

/// The part of the writes that is kept for an hour.
const HOUR_WRITES: &[&str] = &[
    "cache_creation.ephemeral_1h_input_tokens",
    "prompt_tokens_details.cache_creation_token_details.ephemeral_1h_input_tokens",
    "input_token_details.ephemeral_1h_input_tokens",
    "cache_write_1h_tokens",
];

const OUTPUT: &[&str] = &[
    "completion_tokens",
    "completionTokens",
    "output_tokens",
    "outputTokens",
    "candidatesTokenCount",
    "candidates_token_count",
    "eval_count",
];
const INCLUDED_REASONING: &[&str] = &[
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
    "output_token_details.reasoning",
    "reasoning_output_tokens",
    "reasoningTokens",
    "reasoning_tokens",
];
/// Gemini counts its thoughts apart from its answer.
const EXTRA_REASONING: &[&str] = &["thoughtsTokenCount", "thoughts_token_count"];
/// Anthropic's counts of the tools that its server ran within the call.
const SERVER_SEARCHES: &[&str] = &["server_tool_use.web_search_requests"];
const SERVER_FETCHES: &[&str] = &["server_tool_use.web_fetch_requests"];
const TOTAL: &[&str] = &["total_tokens", "totalTokens"];

pub fn read(usage: &Value) -> Result<Usage, BadRecord> {
    // Anthropic's totals add up a server-side loop, whose last pass is the context.
    let mut passes = usage["iterations"].as_array().into_iter().flatten();
    let usage = passes.rfind(|pass| pass["type"] == "message").unwrap_or(usage);
    let usage = ["usageMetadata", "usage_metadata"].iter().find_map(|key| usage.get(key)).unwrap_or(usage);

    let largest = |paths: &[&str]| {
        let mut largest = None;
        for path in paths {
            let value = path.split('.').fold(usage, |value, key| &value[key]);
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
    let usage = Usage {
        input_tokens: if is_whole { prompt } else { prompt + cached },
        cache_read_tokens: reads,
        cache_write_tokens: writes,
        cache_write_1h_tokens: count(HOUR_WRITES)?.min(writes),
        // Some providers spell it as included and leave it out.
        output_tokens: output + thoughts + if reasoning > output { reasoning } else { Tokens::ZERO },
        reasoning_tokens: reasoning + thoughts,
        server_tool_calls: (count(SERVER_SEARCHES)? + count(SERVER_FETCHES)?).0 as u32,
    };
    let limit = Tokens(limits::TOKENS);
    if usage.input_tokens.max(usage.output_tokens) > limit {
        return Err(BadRecord::at("usage", format!("its counts add up to more than {limit}")));
    }
    Ok(usage)
}
