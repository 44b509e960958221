-- What sessions used and cost. Rows are found by event time, and partitioned and kept by arrival,
-- so old runs that are sent today are neither dated today nor dropped at once.

-- A row for each charge of a report, or one for a report that has none.
CREATE TABLE IF NOT EXISTS usage_log (
    recorded_at DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    -- The start of the hour that `event_at` is in.
    timestamp DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    event_at DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    agent_id String CODEC(ZSTD),
    session_id String CODEC(ZSTD),
    -- A session's id can be used again after its end. This tells the uses apart.
    run String CODEC(ZSTD),
    sequence UInt32 CODEC(Delta, ZSTD),
    charge_number UInt16 CODEC(ZSTD),
    agent_name LowCardinality(String),
    parent_agent_id String CODEC(ZSTD),
    labels Map(LowCardinality(String), String) CODEC(ZSTD),
    model LowCardinality(String),
    policy LowCardinality(String),
    mode LowCardinality(String),
    cache_miss LowCardinality(String),
    llm_calls Int32 CODEC(ZSTD),
    unpriced_calls Int32 CODEC(ZSTD),
    cost_usd Nullable(Float64) CODEC(ZSTD),
    cache_miss_usd Nullable(Float64) CODEC(ZSTD),
    input_tokens Int64 CODEC(ZSTD),
    cache_read_tokens Int64 CODEC(ZSTD),
    cache_write_tokens Int64 CODEC(ZSTD),
    output_tokens Int64 CODEC(ZSTD),
    peak_tokens UInt64 CODEC(ZSTD),
    lowest_score Float64 CODEC(ZSTD),
    limiting_signal LowCardinality(String),
    compactions UInt8,
    overflows UInt8,
    closed Bool,
    outcome LowCardinality(String),
    tokens_by_kind Map(LowCardinality(String), UInt64) CODEC(ZSTD),
    tokens_by_tool Map(LowCardinality(String), UInt64) CODEC(ZSTD),
    usd_by_tool Map(LowCardinality(String), Float64) CODEC(ZSTD),
    window_by_tool Map(LowCardinality(String), UInt64) CODEC(ZSTD)
) ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (timestamp, agent_id, session_id, run, sequence, charge_number)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- What a report counts only once goes with its last charge, which is its own call.
-- A call of the first release has no `cost`, and counts as unpriced.
CREATE MATERIALIZED VIEW IF NOT EXISTS usage_log_feed TO usage_log POPULATE AS
SELECT
    recorded_at,
    toDateTime64(toStartOfHour(event_at), 3, 'UTC') AS timestamp,
    event_at, agent_id, session_id,
    splitByChar('-', report_id)[1] AS run,
    sequence, charge_number, agent_name, parent_agent_id, labels,
    ifNull(JSONExtract(charge, 'model', 'Nullable(String)'), session_model) AS model,
    policy, mode,
    JSONExtractString(charge, 'cache_miss') AS cache_miss,
    JSONExtractInt(charge, 'calls') AS llm_calls,
    JSONExtractInt(charge, 'unpriced_calls') AS unpriced_calls,
    JSONExtract(charge, 'usd', 'Nullable(Float64)') AS cost_usd,
    JSONExtract(charge, 'cache_miss_usd', 'Nullable(Float64)') AS cache_miss_usd,
    JSONExtractInt(charge, 'input_tokens') AS input_tokens,
    JSONExtractInt(charge, 'cache_read_tokens') AS cache_read_tokens,
    JSONExtractInt(charge, 'cache_write_tokens') AS cache_write_tokens,
    JSONExtractInt(charge, 'output_tokens') AS output_tokens,
    tokens AS peak_tokens,
    health_score AS lowest_score,
    limiting_signal,
    charge_number = length(charges) AND compacted AS compactions,
    charge_number = length(charges) AND error = 'context_overflow' AS overflows,
    closed, outcome,
    -- A call on the side is smaller than the context, which it doesn't carry.
    JSONExtract(if(llm_calls > 0 AND input_tokens >= tokens, kinds, '{}'), 'Map(String, UInt64)') AS tokens_by_kind,
    JSONExtract(if(charge_number = length(charges), cost, '{}'), 'tokens_by_tool', 'Map(String, UInt64)') AS tokens_by_tool,
    JSONExtract(charge, 'usd_by_tool', 'Map(String, Float64)') AS usd_by_tool,
    window_by_tool
FROM (
    SELECT
        recorded_at, timestamp AS event_at, report_id, agent_id, session_id, sequence, agent_name,
        parent_agent_id, labels, model AS session_model, policy, mode, tokens, health_score, limiting_signal,
        compacted, closed,
        JSONExtractString(report, 'error') AS error,
        if(closed, JSONExtractString(report, 'session', 'outcome'), '') AS outcome,
        JSONExtractRaw(report, 'context', 'tokens_by_kind') AS kinds,
        JSONExtract(report, 'window', 'tokens_by_tool', 'Map(String, UInt64)') AS window_by_tool,
        JSONExtractRaw(report, 'cost') AS cost,
        multiIf(
            JSONLength(cost, 'charges') > 0, JSONExtractArrayRaw(cost, 'charges'),
            cause = 'llm_call' AND NOT JSONHas(cost, 'charges'), ['{"calls": 1, "unpriced_calls": 1}'],
            ['{}']
        ) AS charges
    FROM report_log
)
ARRAY JOIN charges AS charge, arrayEnumerate(charges) AS charge_number;

CREATE OR REPLACE VIEW usage AS
SELECT
    recorded_at, timestamp, toDate(timestamp) AS day, event_at AS first_at, event_at AS last_at,
    agent_id, session_id, run, agent_name, parent_agent_id, labels, model, policy, mode,
    llm_calls, unpriced_calls, cost_usd,
    cache_miss, if(cache_miss = '', 0, llm_calls) AS cache_misses, cache_miss_usd,
    input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, peak_tokens,
    lowest_score, event_at AS lowest_at, limiting_signal, compactions, overflows
FROM usage_log FINAL;

CREATE OR REPLACE VIEW usage_by_kind AS
SELECT recorded_at, timestamp, agent_id, session_id, agent_name, labels, model, kind, tokens
FROM usage_log FINAL ARRAY JOIN mapKeys(tokens_by_kind) AS kind, mapValues(tokens_by_kind) AS tokens;

CREATE OR REPLACE VIEW usage_by_tool AS
SELECT
    recorded_at, timestamp, agent_id, session_id, agent_name, labels, model, tool,
    tokens_by_tool[tool] AS tokens,
    if(mapContains(usd_by_tool, tool), usd_by_tool[tool], NULL) AS cost_usd,
    window_by_tool[tool] AS peak_tokens
FROM usage_log FINAL
ARRAY JOIN arrayDistinct(arrayConcat(mapKeys(tokens_by_tool), mapKeys(usd_by_tool), mapKeys(window_by_tool))) AS tool;

CREATE OR REPLACE VIEW sessions AS
SELECT
    max(slice.recorded_at) AS recorded_at, min(event_at) AS started_at, max(event_at) AS timestamp,
    agent_id, session_id,
    argMax(slice.agent_name, sequence) AS agent_name,
    argMax(slice.parent_agent_id, sequence) AS parent_agent_id,
    argMax(slice.labels, sequence) AS labels,
    argMax(slice.policy, sequence) AS policy,
    argMax(slice.mode, sequence) AS mode,
    max(slice.closed) AS closed, max(slice.outcome) AS outcome,
    sum(slice.llm_calls) AS llm_calls,
    sum(slice.unpriced_calls) AS unpriced_calls,
    if(sum(slice.unpriced_calls) = 0, sum(slice.cost_usd), NULL) AS cost_usd,
    sumIf(slice.llm_calls, cache_miss != '') AS cache_misses,
    if(sum(slice.unpriced_calls) = 0, sum(slice.cache_miss_usd), NULL) AS cache_miss_usd,
    sum(slice.input_tokens) AS input_tokens,
    sum(slice.cache_read_tokens) AS cache_read_tokens,
    sum(slice.cache_write_tokens) AS cache_write_tokens,
    sum(slice.output_tokens) AS output_tokens,
    max(slice.peak_tokens) AS peak_tokens,
    min(slice.lowest_score) AS lowest_score,
    sum(slice.compactions) AS compactions,
    sum(slice.overflows) AS overflows
FROM usage_log AS slice FINAL
GROUP BY agent_id, session_id, run;

-- The next two also read what the first release kept of sessions whose reports were gone by the upgrade.
CREATE OR REPLACE VIEW model_health AS
SELECT
    hour, model,
    count() AS sessions,
    countIf(score > 80) AS healthy,
    countIf(score > 60 AND score <= 80) AS warning,
    countIf(score > 40 AND score <= 60) AS degraded,
    countIf(score <= 40) AS critical,
    round(avg(score), 1) AS avg_lowest_score,
    min(score) AS lowest_score
FROM (
    SELECT timestamp AS hour, model, min(lowest_score) AS score FROM usage_log
    GROUP BY hour, model, agent_id, session_id
    UNION ALL
    SELECT recorded_at, model, health_score FROM statuses
    WHERE seconds = 3600 AND (agent_id, session_id) NOT IN (SELECT agent_id, session_id FROM usage_log)
)
GROUP BY hour, model;

CREATE OR REPLACE VIEW tool_usage AS
SELECT
    day, team, version, agent_name, tool,
    count() AS sessions,
    round(avg(nullIf(peak, 0))) AS avg_peak_tokens,
    max(peak) AS peak_tokens,
    sum(returned) AS tokens,
    sum(usd) AS cost_usd
FROM (
    SELECT
        toDate(timestamp) AS day, labels['team'] AS team, labels['version'] AS version, agent_name, tool,
        max(peak_tokens) AS peak, sum(tokens) AS returned, sum(cost_usd) AS usd
    FROM usage_by_tool GROUP BY day, team, version, agent_name, tool, agent_id, session_id
    UNION ALL
    SELECT toDate(recorded_at), labels['team'], labels['version'], agent_name, tool, tokens, 0, NULL
    FROM tool_log FINAL WHERE (agent_id, session_id) NOT IN (SELECT agent_id, session_id FROM usage_log)
)
GROUP BY day, team, version, agent_name, tool;

DROP VIEW IF EXISTS tool_log_feed;

CREATE OR REPLACE VIEW reports AS
SELECT
    *,
    JSONExtract(report, 'cost', 'call_usd', 'Nullable(Float64)') AS call_usd,
    JSONExtract(report, 'cost', 'session_usd', 'Nullable(Float64)') AS session_usd,
    JSONExtractString(report, 'cost', 'cache_miss') AS cache_miss
FROM report_log FINAL;

ALTER TABLE compaction_log
ADD COLUMN IF NOT EXISTS agent_name LowCardinality(String),
ADD COLUMN IF NOT EXISTS labels Map(LowCardinality(String), String),
ADD COLUMN IF NOT EXISTS model LowCardinality(String),
ADD COLUMN IF NOT EXISTS forced Nullable(Bool),
ADD COLUMN IF NOT EXISTS mid_task Nullable(Bool);

ALTER TABLE compaction_log_feed MODIFY QUERY
SELECT
    recorded_at, timestamp, report_id, agent_id, session_id, generation, agent_name, labels, model,
    JSONExtractBool(report, 'compaction', 'inferred') AS inferred,
    JSONExtractString(report, 'compaction', 'recommendation_id') AS recommendation_id,
    JSONExtract(report, 'compaction', 'delay_seconds', 'Nullable(Float64)') AS delay_seconds,
    JSONExtractUInt(report, 'compaction', 'tokens_freed') AS tokens_freed,
    JSONExtract(report, 'compaction', 'predicted_gain', 'Nullable(Float64)') AS predicted_gain,
    JSONExtractFloat(report, 'compaction', 'actual_gain') AS actual_gain,
    JSONExtract(report, 'compaction', 'forced', 'Nullable(Bool)') AS forced,
    JSONExtract(report, 'compaction', 'mid_task', 'Nullable(Bool)') AS mid_task
FROM report_log WHERE compacted;

CREATE OR REPLACE VIEW compactions AS SELECT * FROM compaction_log FINAL;

ALTER TABLE session_log ADD COLUMN IF NOT EXISTS cost_usd Nullable(Float64);

ALTER TABLE session_log_feed MODIFY QUERY
SELECT
    recorded_at, agent_id, session_id, sequence, agent_name, parent_agent_id, labels, policy, mode, model,
    parseDateTime64BestEffort(JSONExtractString(summary, 'started_at'), 3, 'UTC') AS started_at,
    timestamp AS ended_at,
    cause = 'expired' AS expired,
    JSONExtractString(summary, 'outcome') AS outcome,
    JSONExtractUInt(summary, 'llm_calls') AS llm_calls,
    JSONExtractUInt(summary, 'tool_calls') AS tool_calls,
    JSONExtractUInt(summary, 'input_tokens') AS input_tokens,
    JSONExtractUInt(summary, 'cache_read_tokens') AS cache_read_tokens,
    JSONExtractUInt(summary, 'cache_write_tokens') AS cache_write_tokens,
    JSONExtractUInt(summary, 'output_tokens') AS output_tokens,
    JSONExtractUInt(summary, 'peak_tokens') AS peak_tokens,
    JSONExtractFloat(summary, 'lowest_score') AS lowest_score,
    JSONExtractUInt(summary, 'compactions') AS compactions,
    JSONExtractUInt(summary, 'overflows') AS overflows,
    JSONExtract(report, 'cost', 'session_usd', 'Nullable(Float64)') AS cost_usd
FROM (SELECT *, JSONExtractRaw(report, 'session') AS summary FROM report_log WHERE closed);

CREATE OR REPLACE VIEW closed_sessions AS SELECT * FROM session_log FINAL;
