-- Every statement here may run twice, and from several instances at once.
--
-- A crash between an insert and its offset commit repeats rows, so each table replaces by a
-- deterministic key and each view reads it with FINAL. A materialized view may replace, never sum.
-- `recorded_at` is the event's arrival: it is the same on every repeat, and retention counts from it.

CREATE TABLE IF NOT EXISTS report_log (
    recorded_at DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    timestamp DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    report_id String CODEC(ZSTD),
    sequence UInt32,
    cause LowCardinality(String),
    agent_id String,
    session_id String,
    agent_name LowCardinality(String),
    parent_agent_id String,
    labels Map(LowCardinality(String), String),
    policy LowCardinality(String),
    mode LowCardinality(String),
    revision LowCardinality(String),
    health_score Float64,
    status LowCardinality(String),
    limiting_signal LowCardinality(String),
    model LowCardinality(String),
    context_window UInt64,
    tokens UInt64,
    projected_tokens UInt64,
    generation UInt32,
    triggers UInt8,
    compacted Bool,
    closed Bool,
    report String CODEC(ZSTD),
    -- An agent is in few days' parts, but the sort key can rule out none of them.
    INDEX by_agent agent_id TYPE bloom_filter(0.01) GRANULARITY 1
) ENGINE = ReplacingMergeTree
PARTITION BY toDate(recorded_at)
ORDER BY (agent_id, session_id, timestamp, report_id)
-- Reports are wide, and one agent's are few.
SETTINGS ttl_only_drop_parts = 1, index_granularity = 1024;

CREATE VIEW IF NOT EXISTS reports AS SELECT * FROM report_log FINAL;

CREATE TABLE IF NOT EXISTS trigger_log (
    recorded_at DateTime64(3, 'UTC'),
    timestamp DateTime64(3, 'UTC'),
    recommendation_id String,
    attempt UInt32,
    report_id String,
    agent_id String,
    session_id String,
    agent_name LowCardinality(String),
    labels Map(LowCardinality(String), String),
    policy LowCardinality(String),
    mode LowCardinality(String),
    model LowCardinality(String),
    health_score Float64,
    tokens UInt64,
    generation UInt32,
    action LowCardinality(String),
    signal LowCardinality(String),
    priority LowCardinality(String),
    reason String CODEC(ZSTD),
    estimated_quality_gain Float64
) ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (recorded_at, recommendation_id, attempt);

CREATE MATERIALIZED VIEW IF NOT EXISTS trigger_log_feed TO trigger_log AS
SELECT
    recorded_at, timestamp, report_id, agent_id, session_id, agent_name, labels, policy, mode, model,
    health_score, tokens, generation,
    JSONExtractString(advice, 'id') AS recommendation_id,
    JSONExtractUInt(advice, 'attempt') AS attempt,
    JSONExtractString(advice, 'action') AS action,
    JSONExtractString(advice, 'signal') AS signal,
    JSONExtractString(advice, 'priority') AS priority,
    JSONExtractString(advice, 'reason') AS reason,
    JSONExtractFloat(advice, 'estimated_quality_gain') AS estimated_quality_gain
FROM (SELECT * FROM report_log WHERE triggers > 0)
ARRAY JOIN JSONExtractArrayRaw(report, 'recommendations') AS advice
WHERE JSONExtractBool(advice, 'trigger');

CREATE VIEW IF NOT EXISTS triggers AS SELECT * FROM trigger_log FINAL;

CREATE TABLE IF NOT EXISTS compaction_log (
    recorded_at DateTime64(3, 'UTC'),
    timestamp DateTime64(3, 'UTC'),
    report_id String,
    agent_id String,
    session_id String,
    generation UInt32,
    inferred Bool,
    recommendation_id String,
    delay_seconds Nullable(Float64),
    tokens_freed UInt64,
    predicted_gain Nullable(Float64),
    actual_gain Float64
) ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (timestamp, report_id);

CREATE MATERIALIZED VIEW IF NOT EXISTS compaction_log_feed TO compaction_log AS
SELECT
    recorded_at, timestamp, report_id, agent_id, session_id, generation,
    JSONExtractBool(report, 'compaction', 'inferred') AS inferred,
    JSONExtractString(report, 'compaction', 'recommendation_id') AS recommendation_id,
    JSONExtract(report, 'compaction', 'delay_seconds', 'Nullable(Float64)') AS delay_seconds,
    JSONExtractUInt(report, 'compaction', 'tokens_freed') AS tokens_freed,
    JSONExtract(report, 'compaction', 'predicted_gain', 'Nullable(Float64)') AS predicted_gain,
    JSONExtractFloat(report, 'compaction', 'actual_gain') AS actual_gain
FROM report_log WHERE compacted;

CREATE VIEW IF NOT EXISTS compactions AS SELECT * FROM compaction_log FINAL;

-- A call that straggles in after the end gives a later row with corrected totals.
CREATE TABLE IF NOT EXISTS session_log (
    recorded_at DateTime64(3, 'UTC'),
    started_at DateTime64(3, 'UTC'),
    ended_at DateTime64(3, 'UTC'),
    agent_id String,
    session_id String,
    sequence UInt32,
    agent_name LowCardinality(String),
    parent_agent_id String,
    labels Map(LowCardinality(String), String),
    policy LowCardinality(String),
    mode LowCardinality(String),
    model LowCardinality(String),
    expired Bool,
    outcome LowCardinality(String),
    llm_calls UInt32,
    tool_calls UInt32,
    input_tokens UInt64,
    cache_read_tokens UInt64,
    cache_write_tokens UInt64,
    output_tokens UInt64,
    peak_tokens UInt64,
    lowest_score Float64,
    compactions UInt32,
    overflows UInt32
) ENGINE = ReplacingMergeTree(sequence)
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (started_at, agent_id, session_id);

CREATE MATERIALIZED VIEW IF NOT EXISTS session_log_feed TO session_log AS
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
    JSONExtractUInt(summary, 'overflows') AS overflows
FROM (SELECT *, JSONExtractRaw(report, 'session') AS summary FROM report_log WHERE closed);

CREATE VIEW IF NOT EXISTS closed_sessions AS SELECT * FROM session_log FINAL;

-- Counters are cumulative since `started_at`, so take each run's latest row and add those up.
CREATE TABLE IF NOT EXISTS stats_log (
    recorded_at DateTime64(3, 'UTC'),
    instance LowCardinality(String),
    started_at DateTime64(3, 'UTC'),
    sessions UInt64,
    lag UInt64,
    counters Map(LowCardinality(String), UInt64)
) ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (instance, started_at, recorded_at);

CREATE VIEW IF NOT EXISTS service_stats AS SELECT * FROM stats_log FINAL;

-- The latest report of each session. Sequences start again after an expiry, so arrival comes first.
CREATE TABLE IF NOT EXISTS agent_log (
    recorded_at DateTime64(3, 'UTC'),
    timestamp DateTime64(3, 'UTC'),
    sequence UInt32,
    agent_id String,
    session_id String,
    agent_name LowCardinality(String),
    parent_agent_id String,
    labels Map(LowCardinality(String), String),
    model LowCardinality(String),
    health_score Float64,
    status LowCardinality(String),
    limiting_signal LowCardinality(String),
    action LowCardinality(String),
    context_window UInt64,
    tokens UInt64,
    closed Bool,
    report String CODEC(ZSTD),
    recency UInt64 MATERIALIZED bitShiftLeft(toUInt64(toUnixTimestamp64Milli(recorded_at)), 21) + sequence % 2097152
) ENGINE = ReplacingMergeTree(recency)
ORDER BY (agent_id, session_id)
SETTINGS index_granularity = 1024;

CREATE MATERIALIZED VIEW IF NOT EXISTS agent_log_feed TO agent_log AS
SELECT
    recorded_at, timestamp, sequence, agent_id, session_id, agent_name, parent_agent_id, labels, model,
    health_score, status, limiting_signal,
    JSONExtractString(report, 'recommendations', 1, 'action') AS action,
    context_window, tokens, closed, report
FROM report_log;

CREATE VIEW IF NOT EXISTS agents AS SELECT * FROM agent_log FINAL;

-- Each session at its worst in each minute, and again in each hour.
CREATE TABLE IF NOT EXISTS status_log (
    seconds UInt16,
    recorded_at DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
    agent_id String,
    session_id String,
    agent_name LowCardinality(String),
    parent_agent_id String,
    labels Map(LowCardinality(String), String),
    model LowCardinality(String),
    health_score Float64,
    status LowCardinality(String),
    sickness UInt16 MATERIALIZED toUInt16(round(1000 - health_score * 10))
) ENGINE = ReplacingMergeTree(sickness)
PARTITION BY (seconds, toMonday(recorded_at))
ORDER BY (seconds, recorded_at, agent_id, session_id);

CREATE MATERIALIZED VIEW IF NOT EXISTS status_log_feed TO status_log AS
SELECT
    seconds,
    toDateTime64(intDiv(toUnixTimestamp(report_log.recorded_at), seconds) * seconds, 3, 'UTC') AS recorded_at,
    agent_id, session_id, agent_name, parent_agent_id, labels, model, health_score, status
FROM report_log ARRAY JOIN [60, 3600] AS seconds;

CREATE VIEW IF NOT EXISTS statuses AS SELECT * FROM status_log FINAL;

CREATE VIEW IF NOT EXISTS model_health AS
SELECT
    recorded_at AS hour, model,
    count() AS sessions,
    countIf(status = 'healthy') AS healthy,
    countIf(status = 'warning') AS warning,
    countIf(status = 'degraded') AS degraded,
    countIf(status = 'critical') AS critical,
    round(avg(health_score), 1) AS avg_lowest_score,
    min(health_score) AS lowest_score
FROM statuses WHERE seconds = 3600
GROUP BY hour, model;

-- A repeated row changes no argMin, so this needs no FINAL.
CREATE VIEW IF NOT EXISTS unhealthy_sizes AS
SELECT
    model,
    count() AS contexts,
    quantileExactLow(0.1)(size) AS p10_tokens,
    quantileExactLow(0.5)(size) AS median_tokens,
    quantileExactLow(0.9)(size) AS p90_tokens,
    sumMap(map(toString(signal), toUInt64(1))) AS signals
FROM (
    SELECT
        model,
        argMin(tokens, (timestamp, sequence)) AS size,
        argMin(limiting_signal, (timestamp, sequence)) AS signal
    FROM report_log WHERE status != 'healthy'
    GROUP BY model, agent_id, session_id, generation
)
GROUP BY model;

CREATE TABLE IF NOT EXISTS result_log (
    recorded_at DateTime64(3, 'UTC'),
    recommendation_id String,
    sequence UInt32,
    result LowCardinality(String),
    health_score Float64
) ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (recommendation_id, sequence);

CREATE MATERIALIZED VIEW IF NOT EXISTS result_log_feed TO result_log AS
SELECT
    recorded_at, sequence, health_score,
    JSONExtractString(report, 'result', 'recommendation_id') AS recommendation_id,
    JSONExtractString(report, 'result', 'result') AS result
FROM report_log WHERE position(report, '"result":{') > 0;

-- A row for each recommendation, as it was first raised, with what followed.
CREATE VIEW IF NOT EXISTS trigger_effects AS
SELECT
    raised.recorded_at AS recorded_at, raised.timestamp AS timestamp,
    raised.recommendation_id AS recommendation_id,
    agent_id, session_id, agent_name, labels, policy, mode, model, action, signal, priority, attempts,
    health_score, tokens, estimated_quality_gain,
    ifNull(answer, '') AS result, score_after,
    freed IS NOT NULL AS compacted, delay AS delay_seconds, freed AS tokens_freed, gain AS actual_gain
FROM (
    SELECT *, max(attempt) OVER (PARTITION BY recommendation_id) AS attempts
    FROM triggers ORDER BY attempt, recorded_at LIMIT 1 BY recommendation_id
) AS raised
LEFT JOIN (
    SELECT
        recommendation_id,
        toString(argMax(result, sequence)) AS answer,
        toNullable(argMax(health_score, sequence)) AS score_after
    FROM result_log GROUP BY recommendation_id
) AS answered ON answered.recommendation_id = raised.recommendation_id
LEFT JOIN (
    SELECT
        recommendation_id,
        argMin(delay_seconds, timestamp) AS delay,
        toNullable(argMin(tokens_freed, timestamp)) AS freed,
        toNullable(argMin(actual_gain, timestamp)) AS gain
    FROM compaction_log GROUP BY recommendation_id
) AS shrunk ON shrunk.recommendation_id = raised.recommendation_id;

-- Reports' windows overlap, so they can't be added up. This keeps each session's largest of the day.
CREATE TABLE IF NOT EXISTS tool_log (
    recorded_at DateTime64(3, 'UTC'),
    agent_id String,
    session_id String,
    agent_name LowCardinality(String),
    labels Map(LowCardinality(String), String),
    tool LowCardinality(String),
    tokens UInt64
) ENGINE = ReplacingMergeTree(tokens)
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (toDate(recorded_at), agent_id, session_id, tool);

CREATE MATERIALIZED VIEW IF NOT EXISTS tool_log_feed TO tool_log AS
SELECT recorded_at, agent_id, session_id, agent_name, labels, added.1 AS tool, added.2 AS tokens
FROM report_log ARRAY JOIN JSONExtractKeysAndValues(report, 'window', 'tokens_by_tool', 'UInt64') AS added;

CREATE VIEW IF NOT EXISTS tool_usage AS
SELECT
    toDate(recorded_at) AS day, labels['team'] AS team, labels['version'] AS version, agent_name, tool,
    count() AS sessions,
    round(avg(tokens)) AS avg_peak_tokens,
    max(tokens) AS peak_tokens
FROM tool_log FINAL
GROUP BY day, team, version, agent_name, tool;

-- Calls of the MCP tools. An insert here is never repeated.
CREATE TABLE IF NOT EXISTS mcp_log (
    recorded_at DateTime64(3, 'UTC'),
    position Int64,
    tool LowCardinality(String),
    agent_id String,
    model LowCardinality(String),
    duration_ms Float64,
    health_score Nullable(UInt8),
    status LowCardinality(String),
    token_count Nullable(UInt64),
    token_percentage Nullable(Float64),
    tool_calls_count Nullable(UInt32),
    session_duration_minutes Nullable(UInt32)
) ENGINE = MergeTree
PARTITION BY toYYYYMM(recorded_at)
ORDER BY (agent_id, position);

CREATE VIEW IF NOT EXISTS mcp_calls AS SELECT * FROM mcp_log;
