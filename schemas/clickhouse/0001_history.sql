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
    report String CODEC(ZSTD)
) ENGINE = ReplacingMergeTree
PARTITION BY toDate(recorded_at)
ORDER BY (agent_id, session_id, timestamp, report_id)
SETTINGS ttl_only_drop_parts = 1;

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
ORDER BY (timestamp, recommendation_id, attempt);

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
