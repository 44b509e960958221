-- Every statement here may run twice, and from several instances at once.
--
-- Offsets are committed when an insert returns, so by then its part must be on disk, and so must a
-- merged part before its sources are deleted. Give any new table the same settings.

ALTER TABLE report_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE trigger_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE compaction_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE session_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE stats_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE agent_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE status_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE result_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE tool_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

ALTER TABLE mcp_log
MODIFY SETTING fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- Rows that are already stored get these from their reports, as new rows do.
ALTER TABLE agent_log
ADD COLUMN IF NOT EXISTS expired Bool DEFAULT closed AND JSONExtractString(report, 'cause') = 'expired',
ADD COLUMN IF NOT EXISTS seen_at DateTime64(3, 'UTC')
    DEFAULT if(closed OR labels['read_from'] = 'transcript', timestamp, recorded_at),
ADD COLUMN IF NOT EXISTS started_at DateTime64(3, 'UTC') DEFAULT coalesce(
    parseDateTime64BestEffortOrNull(JSONExtractString(report, 'started_at'), 3, 'UTC'),
    parseDateTime64BestEffortOrNull(JSONExtractString(report, 'session', 'started_at'), 3, 'UTC'),
    timestamp),
ADD COLUMN IF NOT EXISTS lowest_score Float64 DEFAULT coalesce(
    JSONExtract(report, 'lowest_score', 'Nullable(Float64)'),
    JSONExtract(report, 'session', 'lowest_score', 'Nullable(Float64)'),
    health_score),
ADD COLUMN IF NOT EXISTS outcome LowCardinality(String) DEFAULT JSONExtractString(report, 'session', 'outcome'),
ADD COLUMN IF NOT EXISTS window_source LowCardinality(String)
    DEFAULT JSONExtractString(report, 'model', 'window_source'),
ADD COLUMN IF NOT EXISTS limit_tokens Nullable(UInt64)
    DEFAULT JSONExtract(report, 'model', 'limit_tokens', 'Nullable(UInt64)'),
ADD COLUMN IF NOT EXISTS limit_source LowCardinality(String)
    DEFAULT JSONExtractString(report, 'model', 'limit_source'),
ADD COLUMN IF NOT EXISTS cost_usd Nullable(Float64) DEFAULT coalesce(
    JSONExtract(report, 'cost', 'session_usd', 'Nullable(Float64)'),
    nullIf(JSONExtractFloat(report, 'cost', 'priced_usd'), 0)),
ADD COLUMN IF NOT EXISTS unpriced_calls UInt32 DEFAULT JSONExtractUInt(report, 'cost', 'unpriced_calls'),
ADD COLUMN IF NOT EXISTS cache_misses UInt32 DEFAULT JSONExtractUInt(report, 'cost', 'session_cache_misses'),
ADD COLUMN IF NOT EXISTS cache_miss_usd Float64
    DEFAULT JSONExtractFloat(report, 'cost', 'session_cache_miss_usd');

CREATE OR REPLACE VIEW agents AS SELECT * FROM agent_log FINAL;

-- An expiry is no activity, and a transcript's activity is at its own times.
ALTER TABLE status_log_feed MODIFY QUERY
SELECT
    seconds,
    toDateTime64(intDiv(toUnixTimestamp(
        if(labels['read_from'] = 'transcript', timestamp, report_log.recorded_at)
    ), seconds) * seconds, 3, 'UTC') AS recorded_at,
    agent_id, session_id, agent_name, parent_agent_id, labels, model, health_score, status
FROM report_log ARRAY JOIN [60, 3600] AS seconds
WHERE cause != 'expired';

-- A hash of each session that has been forgotten. Its reports that arrived until then are never stored again.
CREATE TABLE IF NOT EXISTS forgotten_log (
    recorded_at DateTime64(3, 'UTC'),
    session UInt64
) ENGINE = ReplacingMergeTree
ORDER BY (recorded_at, session)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;
