-- The views have the names and columns of ClickHouse's. Times are epoch milliseconds, and maps JSON.

CREATE TABLE state (key BLOB PRIMARY KEY, value BLOB NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE report_log (
    -- Never reused, so a reader can go on from where it stopped.
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    recorded_at INTEGER NOT NULL,
    timestamp INTEGER NOT NULL,
    report_id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    triggers INTEGER NOT NULL,
    compacted INTEGER NOT NULL,
    closed INTEGER NOT NULL,
    report TEXT NOT NULL,
    UNIQUE (agent_id, session_id, timestamp, report_id) ON CONFLICT IGNORE
) STRICT;
CREATE INDEX report_log_by_arrival ON report_log (recorded_at);
-- Reports with a trigger, a compaction or a session's end are kept longer, for the views below.
CREATE INDEX report_log_plain ON report_log (recorded_at) WHERE NOT (triggers OR compacted OR closed);
CREATE INDEX report_log_triggers ON report_log (recorded_at) WHERE triggers > 0;
CREATE INDEX report_log_closed ON report_log (agent_id, session_id) WHERE closed;

CREATE VIEW reports AS
SELECT
    recorded_at, timestamp, report_id,
    report ->> 'sequence' AS sequence,
    report ->> 'cause' AS cause,
    agent_id, session_id,
    ifnull(report ->> 'agent_name', '') AS agent_name,
    ifnull(report ->> 'parent_agent_id', '') AS parent_agent_id,
    report -> 'labels' AS labels,
    report ->> '$.policy.name' AS policy,
    report ->> '$.policy.mode' AS mode,
    report ->> '$.policy.revision' AS revision,
    report ->> 'health_score' AS health_score,
    report ->> 'status' AS status,
    ifnull(report ->> 'limiting_signal', '') AS limiting_signal,
    ifnull(report ->> '$.model.name', '') AS model,
    report ->> '$.model.context_window' AS context_window,
    report ->> '$.context.tokens' AS tokens,
    report ->> '$.context.projected_tokens' AS projected_tokens,
    report ->> '$.context.generation' AS generation,
    triggers, compacted, closed, report
FROM report_log;

CREATE VIEW triggers AS
SELECT
    recorded_at, timestamp,
    advice.value ->> 'id' AS recommendation_id,
    advice.value ->> 'attempt' AS attempt,
    report_id, agent_id, session_id, agent_name, labels, policy, mode, model, health_score, tokens, generation,
    advice.value ->> 'action' AS action,
    advice.value ->> 'signal' AS signal,
    advice.value ->> 'priority' AS priority,
    advice.value ->> 'reason' AS reason,
    advice.value ->> 'estimated_quality_gain' AS estimated_quality_gain
FROM reports, json_each(report, '$.recommendations') AS advice
WHERE triggers > 0 AND advice.value ->> 'trigger';

CREATE VIEW compactions AS
SELECT
    recorded_at, timestamp, report_id, agent_id, session_id, generation,
    report ->> '$.compaction.inferred' AS inferred,
    ifnull(report ->> '$.compaction.recommendation_id', '') AS recommendation_id,
    report ->> '$.compaction.delay_seconds' AS delay_seconds,
    report ->> '$.compaction.tokens_freed' AS tokens_freed,
    report ->> '$.compaction.predicted_gain' AS predicted_gain,
    report ->> '$.compaction.actual_gain' AS actual_gain
FROM reports WHERE compacted;

-- With max(), SQLite takes the other columns from the same row: the one with the latest totals.
CREATE VIEW closed_sessions AS
SELECT
    recorded_at,
    CAST(round(unixepoch(report ->> '$.session.started_at', 'subsec') * 1000) AS INTEGER) AS started_at,
    timestamp AS ended_at,
    agent_id, session_id,
    max(sequence) AS sequence,
    agent_name, parent_agent_id, labels, policy, mode, model,
    cause = 'expired' AS expired,
    ifnull(report ->> '$.session.outcome', '') AS outcome,
    report ->> '$.session.llm_calls' AS llm_calls,
    report ->> '$.session.tool_calls' AS tool_calls,
    report ->> '$.session.input_tokens' AS input_tokens,
    report ->> '$.session.cache_read_tokens' AS cache_read_tokens,
    report ->> '$.session.cache_write_tokens' AS cache_write_tokens,
    report ->> '$.session.output_tokens' AS output_tokens,
    report ->> '$.session.peak_tokens' AS peak_tokens,
    report ->> '$.session.lowest_score' AS lowest_score,
    report ->> '$.session.compactions' AS compactions,
    report ->> '$.session.overflows' AS overflows
FROM reports WHERE closed
GROUP BY agent_id, session_id, started_at;

CREATE TABLE stats_log (
    recorded_at INTEGER NOT NULL,
    instance TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    sessions INTEGER NOT NULL,
    lag INTEGER NOT NULL,
    counters TEXT NOT NULL,
    PRIMARY KEY (recorded_at, instance, started_at) ON CONFLICT REPLACE
) STRICT, WITHOUT ROWID;

CREATE VIEW service_stats AS SELECT * FROM stats_log;

-- The latest report of each session.
CREATE TABLE agent_log (
    recorded_at INTEGER NOT NULL,
    timestamp INTEGER NOT NULL,
    sequence INTEGER NOT NULL,
    agent_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    agent_name TEXT NOT NULL,
    parent_agent_id TEXT NOT NULL,
    labels TEXT NOT NULL,
    model TEXT NOT NULL,
    health_score REAL NOT NULL,
    status TEXT NOT NULL,
    limiting_signal TEXT NOT NULL,
    action TEXT NOT NULL,
    context_window INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    closed INTEGER NOT NULL,
    position INTEGER NOT NULL,
    PRIMARY KEY (agent_id, session_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX agent_log_by_arrival ON agent_log (recorded_at);

CREATE VIEW agents AS
SELECT
    recorded_at, timestamp, sequence, agent_id, session_id, agent_name, parent_agent_id, labels, model,
    health_score, status, limiting_signal, action, context_window, tokens, closed,
    (SELECT report FROM report_log WHERE position = agent_log.position) AS report
FROM agent_log;

-- Each session at its worst in each minute, and again in each hour.
CREATE TABLE status_log (
    seconds INTEGER NOT NULL,
    recorded_at INTEGER NOT NULL,
    agent_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    agent_name TEXT NOT NULL,
    parent_agent_id TEXT NOT NULL,
    labels TEXT NOT NULL,
    model TEXT NOT NULL,
    health_score REAL NOT NULL,
    status TEXT NOT NULL,
    PRIMARY KEY (seconds, recorded_at, agent_id, session_id)
) STRICT, WITHOUT ROWID;

CREATE VIEW statuses AS SELECT * FROM status_log;

CREATE TRIGGER report_log_feed AFTER INSERT ON report_log BEGIN
    REPLACE INTO agent_log VALUES (
        new.recorded_at, new.timestamp, new.report ->> 'sequence', new.agent_id, new.session_id,
        ifnull(new.report ->> 'agent_name', ''),
        ifnull(new.report ->> 'parent_agent_id', ''),
        new.report -> 'labels',
        ifnull(new.report ->> '$.model.name', ''),
        new.report ->> 'health_score',
        new.report ->> 'status',
        ifnull(new.report ->> 'limiting_signal', ''),
        ifnull(new.report ->> '$.recommendations[0].action', ''),
        new.report ->> '$.model.context_window',
        new.report ->> '$.context.tokens',
        new.closed, new.position
    );
    INSERT INTO status_log
    SELECT
        seconds, recorded_at - recorded_at % (seconds * 1000),
        agent_id, session_id, agent_name, parent_agent_id, labels, model, health_score, status
    FROM agent_log, (SELECT 60 AS seconds UNION ALL SELECT 3600)
    WHERE agent_id = new.agent_id AND session_id = new.session_id
    ON CONFLICT DO UPDATE SET
        agent_name = excluded.agent_name, parent_agent_id = excluded.parent_agent_id, labels = excluded.labels,
        model = excluded.model, health_score = excluded.health_score, status = excluded.status
    WHERE excluded.health_score <= health_score;
END;
