-- Copies what context-rot-detection left in a HEALTH_HISTORY_DB. Its own tables stay as they are.

INSERT INTO mcp_log
SELECT
    unixepoch(timestamp) * 1000, id, 'check_my_health', agent_id, model, NULL,
    health_score, status, token_count, token_percentage, tool_calls_count, session_duration_minutes
FROM health_checks;

-- It lists every call here, the named agents' checks for a second time.
INSERT INTO mcp_log
SELECT
    unixepoch(timestamp) * 1000, id, tool, iif(agent_id = 'anonymous', '', agent_id), model, duration_ms,
    health_score, ifnull(status, ''), token_count, NULL, NULL, NULL
FROM service_calls WHERE tool != 'check_my_health' OR agent_id = 'anonymous';
