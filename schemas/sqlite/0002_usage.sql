-- What sessions used and cost. Rows are found by event time and kept by arrival, so old runs that
-- are sent today are neither dated today nor dropped at once.

-- Charges added up, by the hour and by all that a query may group them by.
CREATE TABLE usage_log (
    id INTEGER PRIMARY KEY,
    -- The start of the hour.
    timestamp INTEGER NOT NULL,
    agent_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    -- A session's id can be used again after its end. This tells the uses apart.
    run TEXT NOT NULL,
    agent_name TEXT NOT NULL,
    labels TEXT NOT NULL,
    model TEXT NOT NULL,
    policy TEXT NOT NULL,
    mode TEXT NOT NULL,
    cache_miss TEXT NOT NULL,
    parent_agent_id TEXT NOT NULL,
    recorded_at INTEGER NOT NULL,
    -- Of the latest report that is counted here.
    sequence INTEGER NOT NULL,
    first_at INTEGER NOT NULL,
    last_at INTEGER NOT NULL,
    llm_calls INTEGER NOT NULL,
    unpriced_calls INTEGER NOT NULL,
    cost_usd REAL,
    cache_miss_usd REAL,
    input_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    peak_tokens INTEGER NOT NULL,
    lowest_score REAL NOT NULL,
    lowest_at INTEGER NOT NULL,
    limiting_signal TEXT NOT NULL,
    compactions INTEGER NOT NULL,
    overflows INTEGER NOT NULL,
    closed INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    UNIQUE (timestamp, agent_id, session_id, run, agent_name, labels, model, policy, mode, cache_miss)
) STRICT;
CREATE INDEX usage_log_by_arrival ON usage_log (recorded_at);

-- A row of `usage_log`, by tool or by kind of content.
CREATE TABLE usage_part_log (
    usage_id INTEGER NOT NULL,
    is_tool INTEGER NOT NULL,
    name TEXT NOT NULL,
    tokens INTEGER NOT NULL,
    cost_usd REAL,
    peak_tokens INTEGER NOT NULL,
    PRIMARY KEY (usage_id, is_tool, name)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER usage_log_deleted AFTER DELETE ON usage_log BEGIN
    DELETE FROM usage_part_log WHERE usage_id = old.id;
END;

-- A row for each charge of a report, or one for a report that has none. What a report counts only
-- once goes with its last charge, which is its own call.
-- A call of the first release has no `cost`, and counts as unpriced.
CREATE VIEW charges AS
SELECT
    position, recorded_at, timestamp AS event_at, timestamp - timestamp % 3600000 AS hour, agent_id, session_id,
    substr(report_id, 1, instr(report_id, '-') - 1) AS run,
    ifnull(report ->> 'agent_name', '') AS agent_name,
    report -> 'labels' AS labels,
    coalesce(charge.value ->> 'model', report ->> '$.model.name', '') AS model,
    report ->> '$.policy.name' AS policy,
    report ->> '$.policy.mode' AS mode,
    ifnull(charge.value ->> 'cache_miss', '') AS cache_miss,
    charge.key + 1 >= ifnull(json_array_length(report, '$.cost.charges'), 0) AS is_last,
    charge.value AS charge,
    compacted, closed, report
FROM report_log, json_each(CASE
    WHEN json_array_length(report, '$.cost.charges') > 0 THEN report -> '$.cost.charges'
    WHEN report ->> 'cause' = 'llm_call' AND report -> 'cost' IS NULL THEN '[{"calls": 1, "unpriced_calls": 1}]'
    ELSE '[{}]'
END) AS charge;

-- SQLite has no procedures, so inserting a row into that view is how it is counted.
CREATE TRIGGER count_charge INSTEAD OF INSERT ON charges BEGIN
    INSERT INTO usage_log VALUES (
        NULL, new.hour, new.agent_id, new.session_id, new.run, new.agent_name, new.labels,
        new.model, new.policy, new.mode, new.cache_miss,
        ifnull(new.report ->> 'parent_agent_id', ''),
        new.recorded_at,
        -- If the run is sent again and has gone on, its next report has the number that the expiry had.
        (new.report ->> 'sequence') - (new.report ->> 'cause' = 'expired'),
        new.event_at, new.event_at,
        ifnull(new.charge ->> 'calls', 0),
        ifnull(new.charge ->> 'unpriced_calls', 0),
        new.charge ->> 'usd',
        new.charge ->> 'cache_miss_usd',
        ifnull(new.charge ->> 'input_tokens', 0),
        ifnull(new.charge ->> 'cache_read_tokens', 0),
        ifnull(new.charge ->> 'cache_write_tokens', 0),
        ifnull(new.charge ->> 'output_tokens', 0),
        new.report ->> '$.context.tokens',
        new.report ->> 'health_score',
        new.event_at,
        ifnull(new.report ->> 'limiting_signal', ''),
        new.is_last AND new.compacted,
        new.is_last AND new.report ->> 'error' IS 'context_overflow',
        new.closed,
        ifnull(new.report ->> '$.session.outcome', '')
    )
    ON CONFLICT DO UPDATE SET
        parent_agent_id = excluded.parent_agent_id,
        recorded_at = excluded.recorded_at,
        sequence = excluded.sequence,
        last_at = excluded.last_at,
        llm_calls = llm_calls + excluded.llm_calls,
        unpriced_calls = unpriced_calls + excluded.unpriced_calls,
        cost_usd = coalesce(cost_usd + excluded.cost_usd, cost_usd, excluded.cost_usd),
        cache_miss_usd = coalesce(cache_miss_usd + excluded.cache_miss_usd, cache_miss_usd, excluded.cache_miss_usd),
        input_tokens = input_tokens + excluded.input_tokens,
        cache_read_tokens = cache_read_tokens + excluded.cache_read_tokens,
        cache_write_tokens = cache_write_tokens + excluded.cache_write_tokens,
        output_tokens = output_tokens + excluded.output_tokens,
        peak_tokens = max(peak_tokens, excluded.peak_tokens),
        lowest_score = min(lowest_score, excluded.lowest_score),
        lowest_at = iif(excluded.lowest_score < lowest_score, excluded.lowest_at, lowest_at),
        limiting_signal = iif(excluded.lowest_score < lowest_score, excluded.limiting_signal, limiting_signal),
        compactions = compactions + excluded.compactions,
        overflows = overflows + excluded.overflows,
        closed = excluded.closed,
        outcome = excluded.outcome;

    INSERT INTO usage_part_log
    SELECT id, part.*
    FROM (
        SELECT 1, key, 0, value, 0 FROM json_each(new.charge, '$.usd_by_tool')
        UNION ALL
        SELECT 1, key, value, NULL, 0 FROM json_each(new.report, '$.cost.tokens_by_tool') WHERE new.is_last
        UNION ALL
        SELECT 1, key, 0, NULL, value FROM json_each(new.report, '$.window.tokens_by_tool')
        UNION ALL
        -- A call on the side is smaller than the context, which it doesn't carry.
        SELECT 0, key, value, NULL, 0 FROM json_each(new.report, '$.context.tokens_by_kind')
        WHERE new.charge ->> 'calls' AND new.charge ->> 'input_tokens' >= new.report ->> '$.context.tokens'
    ) AS part, usage_log
    WHERE (timestamp, agent_id, session_id, run, agent_name, labels, model, policy, mode, cache_miss) = (
        new.hour, new.agent_id, new.session_id, new.run, new.agent_name, new.labels, new.model,
        new.policy, new.mode, new.cache_miss
    )
    ON CONFLICT DO UPDATE SET
        tokens = tokens + excluded.tokens,
        cost_usd = coalesce(cost_usd + excluded.cost_usd, cost_usd, excluded.cost_usd),
        peak_tokens = max(peak_tokens, excluded.peak_tokens);
END;

INSERT INTO charges SELECT * FROM charges;

-- Usage outlives the reports that it came from, so `report_log` can't tell every run that is sent again.
CREATE TRIGGER usage_log_feed AFTER INSERT ON report_log
WHEN NOT EXISTS (
    SELECT 1 FROM usage_log
    WHERE timestamp = new.timestamp - new.timestamp % 3600000 AND agent_id = new.agent_id
        AND session_id = new.session_id AND run = substr(new.report_id, 1, instr(new.report_id, '-') - 1)
        AND sequence >= new.report ->> 'sequence'
) BEGIN
    INSERT INTO charges SELECT * FROM charges WHERE position = new.position;
END;

CREATE VIEW usage AS
SELECT
    recorded_at, timestamp, date(timestamp / 1000, 'unixepoch') AS day, first_at, last_at,
    agent_id, session_id, run, agent_name, parent_agent_id, labels, model, policy, mode,
    llm_calls, unpriced_calls, cost_usd,
    cache_miss, iif(cache_miss = '', 0, llm_calls) AS cache_misses, cache_miss_usd,
    input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, peak_tokens,
    lowest_score, lowest_at, limiting_signal, compactions, overflows
FROM usage_log;

CREATE VIEW usage_by_kind AS
SELECT recorded_at, timestamp, agent_id, session_id, agent_name, labels, model, name AS kind, tokens
FROM usage_log JOIN usage_part_log ON usage_id = id AND is_tool = 0;

CREATE VIEW usage_by_tool AS
SELECT
    recorded_at, timestamp, agent_id, session_id, agent_name, labels, model, name AS tool,
    tokens, part.cost_usd, part.peak_tokens
FROM usage_log JOIN usage_part_log AS part ON usage_id = id AND is_tool = 1;

CREATE VIEW sessions AS
SELECT
    max(recorded_at) AS recorded_at, min(first_at) AS started_at, max(last_at) AS timestamp,
    agent_id, session_id,
    max(agent_name) FILTER (WHERE is_latest) AS agent_name,
    max(parent_agent_id) FILTER (WHERE is_latest) AS parent_agent_id,
    max(labels) FILTER (WHERE is_latest) AS labels,
    max(policy) FILTER (WHERE is_latest) AS policy,
    max(mode) FILTER (WHERE is_latest) AS mode,
    max(closed) AS closed, max(outcome) AS outcome,
    sum(llm_calls) AS llm_calls,
    sum(unpriced_calls) AS unpriced_calls,
    iif(sum(unpriced_calls) = 0, sum(cost_usd), NULL) AS cost_usd,
    sum(iif(cache_miss = '', 0, llm_calls)) AS cache_misses,
    iif(sum(unpriced_calls) = 0, sum(cache_miss_usd), NULL) AS cache_miss_usd,
    sum(input_tokens) AS input_tokens,
    sum(cache_read_tokens) AS cache_read_tokens,
    sum(cache_write_tokens) AS cache_write_tokens,
    sum(output_tokens) AS output_tokens,
    max(peak_tokens) AS peak_tokens,
    min(lowest_score) AS lowest_score,
    sum(compactions) AS compactions,
    sum(overflows) AS overflows
FROM (SELECT *, sequence = max(sequence) OVER (PARTITION BY agent_id, session_id, run) AS is_latest FROM usage_log)
GROUP BY agent_id, session_id, run;

CREATE VIEW model_health AS
SELECT
    hour, model,
    count(*) AS sessions,
    sum(score > 80) AS healthy,
    sum(score > 60 AND score <= 80) AS warning,
    sum(score > 40 AND score <= 60) AS degraded,
    sum(score <= 40) AS critical,
    round(avg(score), 1) AS avg_lowest_score,
    min(score) AS lowest_score
FROM (
    SELECT timestamp AS hour, model, min(lowest_score) AS score FROM usage_log
    GROUP BY hour, model, agent_id, session_id
)
GROUP BY hour, model;

CREATE VIEW tool_usage AS
SELECT
    day, team, version, agent_name, tool,
    count(*) AS sessions,
    round(avg(nullif(peak, 0))) AS avg_peak_tokens,
    max(peak) AS peak_tokens,
    sum(returned) AS tokens,
    sum(usd) AS cost_usd
FROM (
    SELECT
        date(timestamp / 1000, 'unixepoch') AS day,
        ifnull(labels ->> 'team', '') AS team, ifnull(labels ->> 'version', '') AS version, agent_name, tool,
        max(peak_tokens) AS peak, sum(tokens) AS returned, sum(cost_usd) AS usd
    FROM usage_by_tool GROUP BY day, team, version, agent_name, tool, agent_id, session_id
)
GROUP BY day, team, version, agent_name, tool;

DROP VIEW reports;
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
    triggers, compacted, closed, report,
    report ->> '$.cost.call_usd' AS call_usd,
    report ->> '$.cost.session_usd' AS session_usd,
    ifnull(report ->> '$.cost.cache_miss', '') AS cache_miss
FROM report_log;

CREATE INDEX report_log_compacted ON report_log (timestamp) WHERE compacted;

DROP VIEW compactions;
CREATE VIEW compactions AS
SELECT
    recorded_at, timestamp, report_id, agent_id, session_id, generation,
    report ->> '$.compaction.inferred' AS inferred,
    ifnull(report ->> '$.compaction.recommendation_id', '') AS recommendation_id,
    report ->> '$.compaction.delay_seconds' AS delay_seconds,
    report ->> '$.compaction.tokens_freed' AS tokens_freed,
    report ->> '$.compaction.predicted_gain' AS predicted_gain,
    report ->> '$.compaction.actual_gain' AS actual_gain,
    agent_name, labels, model,
    report ->> '$.compaction.forced' AS forced,
    report ->> '$.compaction.mid_task' AS mid_task
FROM reports WHERE compacted;

-- With max(), SQLite takes the other columns from the same row: the one with the latest totals.
DROP VIEW closed_sessions;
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
    report ->> '$.session.overflows' AS overflows,
    session_usd AS cost_usd
FROM reports WHERE closed
GROUP BY agent_id, session_id, started_at;

CREATE VIEW unhealthy_sizes AS
WITH firsts AS (
    SELECT model, tokens, limiting_signal FROM (
        SELECT
            model, tokens, limiting_signal,
            row_number() OVER (PARTITION BY model, agent_id, session_id, generation ORDER BY timestamp, sequence) AS nth
        FROM reports WHERE status != 'healthy'
    ) WHERE nth = 1
)
-- The ranks are those of ClickHouse's quantileExactLow.
SELECT
    model, contexts,
    max(tokens) FILTER (WHERE below = contexts / 10) AS p10_tokens,
    max(tokens) FILTER (WHERE below = (contexts - 1) / 2) AS median_tokens,
    max(tokens) FILTER (WHERE below = contexts * 9 / 10) AS p90_tokens,
    (
        SELECT json_group_object(limiting_signal, times)
        FROM (SELECT limiting_signal, count(*) AS times FROM firsts WHERE model = ranked.model GROUP BY 1)
    ) AS signals
FROM (
    SELECT
        model, tokens,
        row_number() OVER (PARTITION BY model ORDER BY tokens) - 1 AS below,
        count(*) OVER (PARTITION BY model) AS contexts
    FROM firsts
) AS ranked
GROUP BY model;

CREATE TABLE result_log (
    recorded_at INTEGER NOT NULL,
    agent_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    recommendation_id TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    result TEXT NOT NULL,
    health_score REAL NOT NULL,
    PRIMARY KEY (recommendation_id, sequence) ON CONFLICT REPLACE
) STRICT, WITHOUT ROWID;

CREATE VIEW reported_results AS
SELECT
    position, recorded_at, agent_id, session_id,
    report ->> '$.result.recommendation_id' AS recommendation_id,
    report ->> 'sequence' AS sequence,
    report ->> '$.result.result' AS result,
    report ->> 'health_score' AS health_score
FROM report_log WHERE report ->> '$.result.result' IS NOT NULL;

INSERT INTO result_log
SELECT recorded_at, agent_id, session_id, recommendation_id, sequence, result, health_score FROM reported_results;

-- Few reports have a result, and looking for its key is quicker than parsing them.
CREATE TRIGGER result_log_feed AFTER INSERT ON report_log WHEN new.report GLOB '*"result"*' BEGIN
    INSERT INTO result_log
    SELECT recorded_at, agent_id, session_id, recommendation_id, sequence, result, health_score
    FROM reported_results WHERE position = new.position;
END;

-- A row for each recommendation, as it was first raised, with what followed.
CREATE VIEW trigger_effects AS
SELECT
    raised.recorded_at, raised.timestamp, recommendation_id,
    agent_id, session_id, agent_name, labels, policy, mode, model, action, signal, priority, attempts,
    health_score, tokens, estimated_quality_gain,
    ifnull(result, '') AS result, score_after,
    tokens_freed IS NOT NULL AS compacted, delay_seconds, tokens_freed, actual_gain
FROM (
    SELECT
        *,
        max(attempt) OVER (PARTITION BY recommendation_id) AS attempts,
        row_number() OVER (PARTITION BY recommendation_id ORDER BY attempt, recorded_at) AS nth
    FROM triggers
) AS raised
LEFT JOIN (
    SELECT recommendation_id, max(sequence), result, health_score AS score_after
    FROM result_log GROUP BY recommendation_id
) USING (recommendation_id)
LEFT JOIN (
    SELECT recommendation_id, min(timestamp), delay_seconds, tokens_freed, actual_gain
    FROM compactions GROUP BY recommendation_id
) USING (recommendation_id)
WHERE nth = 1;
