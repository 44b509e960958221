"""Uses every MCP tool with the official client. tests/it/mcp.rs runs it: tools.py stdio|http"""

import asyncio
import json
import re
import sys
from contextlib import AsyncExitStack
from os import environ

import httpx2
from mcp.client import Client
from mcp.client.stdio import StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

ODD_ID = environ["ODD_ID"]


async def connect(stack):
    """A client that checks, and one that asks. Over HTTP they differ in replica and protocol version."""
    if sys.argv[1] == "stdio":
        settings = {"ROTWATCH_HTTP__READ_TOKEN": environ["READ_TOKEN"], "HF_HUB_OFFLINE": "1"}
        arguments = ["mcp", "--url", environ["READER"]]
        server = StdioServerParameters(command=environ["BINARY"], args=arguments, env=settings)
        return [await stack.enter_async_context(Client(server))] * 2
    headers = {"Authorization": f"Bearer {environ['READ_TOKEN']}"}
    http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=120))
    return [
        await stack.enter_async_context(
            Client(streamable_http_client(f"{environ[daemon]}/mcp", http_client=http), mode=mode)
        )
        for daemon, mode in [("WRITER", "legacy"), ("READER", "auto")]
    ]


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    [content] = result.content
    assert not result.is_error, content.text
    return json.loads(content.text)


async def refusal(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result
    return result.content[0].text


def same(actual, expected):
    assert actual == expected, f"{actual} is not {expected}"


async def tools_are_described(client):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    same(sorted(tools), ["check_my_health", "get_agent_health", "get_health_history", "get_service_stats"])
    schema = tools["check_my_health"].input_schema
    same(schema["required"], ["token_count"])
    count = schema["properties"]["token_count"]
    same((count["type"], count["minimum"], len(schema["properties"])), ("integer", 1, 6))
    assert all(argument["description"] for argument in schema["properties"].values())


async def a_real_model_id_gets_its_curve(client):
    facts = {"token_count": 155_000, "tool_calls_count": 12, "session_duration_minutes": 10}
    answer = await call(client, "check_my_health", model="us.anthropic.claude-opus-4-20250514-v1:0", **facts)
    same(answer, await call(client, "check_my_health", model="claude-opus-4", **facts))
    same((answer["health_score"], answer["status"]), (86, "healthy"))
    same(
        answer["token_utilization"],
        {"current": 155_000, "max_effective": 170_000, "percentage": 91.2, "danger_zone_starts_at": 170_000},
    )


async def history_is_in_true_order(checker, asker):
    sizes = [1000, 3000, 2000, 500_000]
    facts = {"agent_id": ODD_ID, "tool_calls_count": 31}
    checks = [await call(checker, "check_my_health", token_count=size, **facts) for size in sizes]
    scores = [check["health_score"] for check in checks]
    for _ in range(300):
        # A busy store may record a check after it has been answered.
        history = await call(asker, "get_health_history", agent_id=ODD_ID, limit=3)
        if history["stats"]["total_checks"] == len(sizes):
            break
        await asyncio.sleep(0.2)
    same([check["token_count"] for check in history["recent_checks"]], [500_000, 2000, 3000])
    newest = history["recent_checks"][0]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", newest.pop("timestamp"))
    same(
        newest,
        {"health_score": scores[3], "status": "danger", "token_count": 500_000, "token_percentage": 500},
    )
    assert abs(history["stats"].pop("avg_health_score") - sum(scores) / 4) < 0.051
    same(history["stats"], {"total_checks": 4, "min_health_score": scores[3], "danger_count": 1})
    nothing = {"total_checks": 0, "avg_health_score": None, "min_health_score": None, "danger_count": 0}
    same(
        await call(asker, "get_health_history", agent_id="nobody"),
        {"agent_id": "nobody", "stats": nothing, "recent_checks": []},
    )


async def stats_count_the_calls(client):
    stats = await call(client, "get_service_stats")
    same(stats["calls_by_tool"]["check_my_health"], 6)
    same(stats["calls_by_status"], {"healthy": 5, "danger": 1})
    same((stats["calls_by_model"]["other"], stats["calls_by_model"]["claude-opus-4"]), (4, 1))
    same(stats["calls_last_hour"], stats["total_calls"])
    assert stats["first_call"] <= stats["last_call"] and stats["avg_duration_ms"] >= 0
    assert stats["unique_agents"] >= 2 and 20 < stats["avg_health_score"] < 100


async def telemetry_gives_the_full_report(client):
    report = await call(client, "get_agent_health", agent_id="hoarder")
    same(report["status"], "critical")
    assert report["recommendations"][0]["evict"]
    same((await call(client, "get_agent_health", agent_id=ODD_ID))["agent_id"], ODD_ID)
    same(
        (await call(client, "get_agent_health", agent_id="veteran", session_id="old"))["cause"],
        "session_ended",
    )


async def mistakes_are_named(client):
    for tool, arguments, named in [
        ("check_my_health", {}, "token_count"),
        ("check_my_health", {"token_count": 0}, "token_count: expected a whole number from 1"),
        ("check_my_health", {"token_count": 5, "tool_calls_count": "many"}, "tool_calls_count: expected"),
        (
            "get_health_history",
            {"agent_id": "a", "limit": 101},
            "limit: expected a whole number from 1 to 100",
        ),
        ("get_agent_health", {"agent_id": "nobody"}, 'no report for agent "nobody"'),
    ]:
        said = await refusal(client, tool, **arguments)
        assert named in said, said


async def main():
    async with AsyncExitStack() as stack:
        checker, asker = await connect(stack)
        await tools_are_described(asker)
        await a_real_model_id_gets_its_curve(checker)
        await history_is_in_true_order(checker, asker)
        await stats_count_the_calls(asker)
        await telemetry_gives_the_full_report(asker)
        await mistakes_are_named(checker)


asyncio.run(main())
