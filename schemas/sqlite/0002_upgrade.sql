-- Tells this file from an earlier one at the same address, so that `send` knows what it has been given.
CREATE TABLE identity (id TEXT NOT NULL) STRICT;
INSERT INTO identity VALUES (lower(hex(randomblob(16))));

-- A row of `agent_log` for each report.
CREATE VIEW agent_log_source AS
SELECT
    recorded_at, timestamp, report ->> 'sequence' AS sequence, agent_id, session_id,
    ifnull(report ->> 'agent_name', '') AS agent_name,
    ifnull(report ->> 'parent_agent_id', '') AS parent_agent_id,
    report -> 'labels' AS labels,
    ifnull(report ->> '$.model.name', '') AS model,
    report ->> 'health_score' AS health_score,
    report ->> 'status' AS status,
    ifnull(report ->> 'limiting_signal', '') AS limiting_signal,
    ifnull(report ->> '$.recommendations[0].action', '') AS action,
    report ->> '$.model.context_window' AS context_window,
    report ->> '$.context.tokens' AS tokens,
    closed, position,
    report ->> 'cause' = 'expired' AS expired,
    iif(closed OR report ->> '$.labels.read_from' = 'transcript', timestamp, recorded_at) AS seen_at,
    ifnull(CAST(round(
        unixepoch(ifnull(report ->> 'started_at', report ->> '$.session.started_at'), 'subsec') * 1000
    ) AS INTEGER), timestamp) AS started_at,
    coalesce(report ->> 'lowest_score', report ->> '$.session.lowest_score', report ->> 'health_score') AS lowest_score,
    ifnull(report ->> '$.session.outcome', '') AS outcome,
    report ->> '$.model.window_source' AS window_source,
    report ->> '$.model.limit_tokens' AS limit_tokens,
    ifnull(report ->> '$.model.limit_source', '') AS limit_source,
    ifnull(report ->> '$.cost.session_usd', nullif(report ->> '$.cost.priced_usd', 0)) AS cost_usd,
    ifnull(report ->> '$.cost.unpriced_calls', 0) AS unpriced_calls,
    ifnull(report ->> '$.cost.session_cache_misses', 0) AS cache_misses,
    ifnull(report ->> '$.cost.session_cache_miss_usd', 0.0) AS cache_miss_usd
FROM report_log;

ALTER TABLE agent_log ADD COLUMN expired INTEGER;
ALTER TABLE agent_log ADD COLUMN seen_at INTEGER;
ALTER TABLE agent_log ADD COLUMN started_at INTEGER;
ALTER TABLE agent_log ADD COLUMN lowest_score REAL;
ALTER TABLE agent_log ADD COLUMN outcome TEXT;
ALTER TABLE agent_log ADD COLUMN window_source TEXT;
ALTER TABLE agent_log ADD COLUMN limit_tokens INTEGER;
ALTER TABLE agent_log ADD COLUMN limit_source TEXT;
ALTER TABLE agent_log ADD COLUMN cost_usd REAL;
ALTER TABLE agent_log ADD COLUMN unpriced_calls INTEGER;
ALTER TABLE agent_log ADD COLUMN cache_misses INTEGER;
ALTER TABLE agent_log ADD COLUMN cache_miss_usd REAL;
REPLACE INTO agent_log SELECT * FROM agent_log_source WHERE position IN (SELECT position FROM agent_log);
-- These have lost their reports to pruning, and were about to be pruned themselves.
DELETE FROM agent_log WHERE seen_at IS NULL;

DROP VIEW agents;
CREATE VIEW agents AS
SELECT
    recorded_at, timestamp, sequence, agent_id, session_id, agent_name, parent_agent_id, labels, model,
    health_score, status, limiting_signal, action, context_window, tokens, closed,
    (SELECT report FROM report_log WHERE position = agent_log.position) AS report,
    expired, seen_at, started_at, lowest_score, outcome, window_source, limit_tokens, limit_source,
    cost_usd, unpriced_calls, cache_misses, cache_miss_usd
FROM agent_log;

DROP TRIGGER report_log_feed;
CREATE TRIGGER report_log_feed AFTER INSERT ON report_log BEGIN
    REPLACE INTO agent_log SELECT * FROM agent_log_source WHERE position = new.position;
    -- An expiry is no activity, and a transcript's activity is at its own times.
    INSERT INTO status_log
    SELECT
        seconds, iif(labels ->> 'read_from' = 'transcript', timestamp, recorded_at) / (seconds * 1000) * seconds * 1000,
        agent_id, session_id, agent_name, parent_agent_id, labels, model, health_score, status
    FROM agent_log, (SELECT 60 AS seconds UNION ALL SELECT 3600)
    WHERE agent_id = new.agent_id AND session_id = new.session_id AND NOT expired
    ON CONFLICT DO UPDATE SET
        agent_name = excluded.agent_name, parent_agent_id = excluded.parent_agent_id, labels = excluded.labels,
        model = excluded.model, health_score = excluded.health_score, status = excluded.status
    WHERE excluded.health_score <= health_score;
END;
