-- Calls of the MCP tools: part of the daemon's file, and all that `rotwatch mcp` keeps in its own.

CREATE TABLE mcp_log (
    recorded_at INTEGER NOT NULL,
    position INTEGER NOT NULL,
    tool TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    model TEXT NOT NULL,
    duration_ms REAL,
    health_score INTEGER,
    status TEXT NOT NULL,
    token_count INTEGER,
    token_percentage REAL,
    tool_calls_count INTEGER,
    session_duration_minutes INTEGER
) STRICT;
CREATE INDEX mcp_log_by_agent ON mcp_log (agent_id, position);
CREATE INDEX mcp_log_by_time ON mcp_log (recorded_at);

CREATE VIEW mcp_calls AS SELECT * FROM mcp_log;
