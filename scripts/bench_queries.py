#!/usr/bin/env python3
"""Times the query API over ClickHouse, on a stack of its own that is removed afterwards.

    scripts/bench_queries.py [AGENTS]

Each of AGENTS (default 100,000) gets 100 reports in one hour. A tenth of them are live, and a tenth
ran on each of the nine days before. ROTWATCH_BIN names the binary (default target/release/rotwatch).
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("ROTWATCH_BIN", str(ROOT / "target/release/rotwatch"))
DAYS, REPORTS, STEPS_PER_INSERT, SAMPLES = 10, 100, 10, 30

# The days' ids interleave, as random ones would, so that the sort key rules out no day's parts.
# The columns vary from row to row. The JSON is a real report with the row's ids put in.
INSERT = """
INSERT INTO rotwatch.report_log
WITH
    {day} + number % {cohort} * {days} AS agent, {step} + intDiv(number, {cohort}) AS step,
    lower(hex(cityHash64(agent))) AS prefix
SELECT
    fromUnixTimestamp64Milli(toInt64({start} + step * 36000 + agent % 36000), 'UTC') AS recorded_at,
    recorded_at AS timestamp, concat(prefix, '-', toString(step)) AS report_id, step + 1 AS sequence,
    'llm_call' AS cause, concat('agent-', toString(agent)) AS agent_id, prefix AS session_id,
    concat('kind-', toString(agent % 20)) AS agent_name, '' AS parent_agent_id,
    map('team', concat('team-', toString(agent % 8)), 'version', toString(agent % 3)) AS labels,
    'default' AS policy, 'enforce' AS mode, '0' AS revision,
    round(100 - 80 * pow(cityHash64(agent, step) % 1000 / 1000, 6), 1) AS health_score,
    multiIf(health_score > 80, 'healthy', health_score > 60, 'warning', health_score > 40, 'degraded',
            'critical') AS status,
    'degradation' AS limiting_signal, ['gpt-4o', 'o3', 'claude-sonnet-4'][1 + agent % 3] AS model,
    200000 AS context_window, step * 1500 + agent % 1000 AS tokens, tokens + 900 AS projected_tokens,
    0 AS generation, cityHash64(step, agent) % 50 = 0 AS triggers, false AS compacted, false AS closed,
    replaceAll(replaceOne(if(triggers, {raising}, {quiet}), 'AGENT', agent_id), 'REPORT', report_id) AS report
FROM numbers({rows})
"""


def fetch(url: str, body: str | None = None) -> bytes:
    with urlopen(url, body.encode() if body else None) as response:
        return bytes(response.read())


def templates() -> dict[str, str]:
    """A report that raises a trigger and one that only lists it, as SQL text."""
    tool = {"type": "tool_call", "tool": "search", "result_tokens": 900}
    call = {"type": "llm_call", "model": "o3", "input_tokens": 130_000}
    events = "\n".join(json.dumps({"agent_id": "AGENT", **event}) for event in [tool, call, call])
    replayed = subprocess.check_output([BINARY, "replay", "-", "--format", "json"], input=events, text=True)
    raising, quiet = re.sub(r"[0-9a-f]{16}\.[0-9a-f]+", "REPORT", replayed).splitlines()
    return {"raising": "'" + raising.replace("'", "''") + "'", "quiet": "'" + quiet.replace("'", "''") + "'"}


@contextmanager
def service() -> Iterator[tuple[str, str]]:
    """The addresses of a daemon and of its ClickHouse."""
    with tempfile.TemporaryDirectory(dir=ROOT / "target", prefix="stack-bench.") as folder:
        ours = {name: value for name, value in os.environ.items() if not name.startswith("ROTWATCH_")}

        def stack(command: str) -> str:
            script = [str(ROOT / "scripts/stack"), command]
            return subprocess.check_output(script, env=ours | {"STACK_DIR": folder}, text=True)

        try:
            stack("up")
            settings = dict(re.findall(r"export (\w+)=(\S+)", stack("env")))
            log = Path(folder, "rotwatch.log")
            serve = [BINARY, "serve", "--listen", "127.0.0.1:0", "--roles", "api,history"]
            with log.open("w") as lines, subprocess.Popen(serve, env=ours | settings, stderr=lines) as daemon:
                try:
                    yield await_daemon(log), settings["ROTWATCH_CLICKHOUSE__URL"]
                finally:
                    daemon.terminate()
        finally:
            stack("down")


def await_daemon(log: Path) -> str:
    for _ in range(120):
        time.sleep(1)
        if found := re.search(r"listening on (\S+)", log.read_text()):
            try:
                fetch(f"{found[1]}/v1/stats")
                return found[1]
            except URLError:
                continue
    sys.exit(f"the daemon didn't start:\n{log.read_text()}")


def fill(clickhouse: str, agents: int) -> None:
    cohort, reports = agents // DAYS, templates()
    for day in range(DAYS):
        start = int(time.time() - (DAYS - 1 - day) * 86_400 - 3600) * 1000
        for step in range(0, REPORTS, STEPS_PER_INSERT):
            shape = {
                "day": day,
                "days": DAYS,
                "cohort": cohort,
                "step": step,
                "rows": cohort * STEPS_PER_INSERT,
            }
            fetch(clickhouse, INSERT.format(start=start, **shape, **reports))
        print(f"stored day {day + 1} of {DAYS}", file=sys.stderr)
    for _ in range(120):
        if int(fetch(clickhouse, "SELECT count() FROM system.merges")) == 0:
            break
        time.sleep(1)


def measure(name: str, daemon: str, paths: Callable[[], list[str]]) -> None:
    """Asks for all of `paths` at once, as a browser does."""
    times = []
    with ThreadPoolExecutor() as pool:
        for _ in range(SAMPLES):
            urls, began = [f"{daemon}/v1/{path}" for path in paths()], time.perf_counter()
            size = sum(map(len, pool.map(fetch, urls)))
            times.append((time.perf_counter() - began) * 1000)
    print(
        f"{name:24} median {statistics.median(times):5.0f} ms   worst {max(times):5.0f} ms   {size:,} bytes"
    )


def fleet_page(
    who: str = "", since: str = "1h", state: str = "live", sort: str = "health_score"
) -> list[str]:
    return [
        f"fleet?since={since}&state={state}{who}",
        f"agents?limit=50&state={state}&sort={sort}{who}",
        f"groups?limit=5&by=label:team&state={state}&sort={sort}{who}",
        f"triggers?since={since}&sort=timestamp&limit=8{who}",
    ]


def main() -> None:
    agents = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    with service() as (daemon, clickhouse):
        fill(clickhouse, agents)
        stats, fleet = (json.loads(fetch(f"{daemon}/v1/{path}")) for path in ["stats", "fleet"])
        live = sum(fleet["live"].values())
        print(f"{stats['total_reports']:,} reports from {stats['unique_agents']:,} agents, {live:,} live")
        measure("one agent's history", daemon, lambda: [f"agents/agent-{random.randrange(agents)}/history"])
        measure("one agent's latest", daemon, lambda: [f"agents/agent-{random.randrange(agents)}"])
        measure("fleet page", daemon, fleet_page)
        measure("fleet page, one label", daemon, lambda: fleet_page(who="&label=team=team-3"))
        measure("fleet page, 7 days", daemon, lambda: fleet_page(since="7d"))
        measure("fleet page, all by cost", daemon, lambda: fleet_page(state="all", sort="cost_usd"))
        measure("service stats", daemon, lambda: ["stats"])
        print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
