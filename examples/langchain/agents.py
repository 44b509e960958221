"""Runs LangChain agents that each read more log than fits their window.

Example: python agents.py --agents 8
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator

import scripted_model
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI
from watch import Inbox, Json, Rotwatch


def read_log(page: int) -> str:
    """Returns one page of the service's log."""
    return "\n".join(
        f"worker_{page}_{line} finished the nightly export without any trouble" for line in range(100)
    )


def say(line: str) -> None:
    # One write, since the inbox has threads of its own.
    print(f"{line}\n", end="", flush=True)


class TalkativeInbox(Inbox):
    def take(self, key: str, report: Json) -> int:
        status = super().take(key, report)
        action, generation = report["recommendations"][0]["action"], report["context"]["generation"]
        say(f"{report['agent_id']} got {action} for generation {generation}")
        return status


def session(name: str, model: ChatOpenAI, inbox: Inbox, url: str) -> Iterator[None]:
    """Yields after each model call."""
    identity = {"agent_id": name, "session_id": "outage", "agent_name": "log-reader"}
    watch = Rotwatch(url, identity, scripted_model.WINDOW, os.environ.get("ROTWATCH_HTTP__INGEST_TOKEN"))
    inbox.agents[name, "outage"] = watch
    watch.start_task("find-outage", "read")
    # Its provenance is what lets rotwatch name it as the first thing to drop.
    leftover = {"kind": "document", "task_id": "plan-offsite"}
    messages = [
        SystemMessage("You investigate outages."),
        HumanMessage("Venues: lakeside. " * 40, id="leftover", response_metadata={"rotwatch": leftover}),
        HumanMessage("Read the log and find the cause.", response_metadata={"rotwatch": {"kind": "task"}}),
    ]
    agent = create_agent(model, [read_log], middleware=[watch])
    try:
        for update in agent.stream({"messages": messages}, stream_mode="updates"):
            if "model" in update:
                yield
    except ContextOverflowError:
        watch.end("failure")
        say(f"{name} overflowed")
    else:
        watch.end("success")
        say(f"{name} finished, having evicted {' '.join(sorted(watch.evicted))}")
    del inbox.agents[name, "outage"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--url", default="http://127.0.0.1:7411", help="the rotwatch daemon")
    parser.add_argument("--port", type=int, default=7412, help="where webhooks arrive")
    parser.add_argument("--step", action="store_true", help="wait for Enter between rounds, not for a second")
    options = parser.parse_args()
    secret = os.environ.get("ROTWATCH_TRIGGER__SECRET") or sys.exit("set ROTWATCH_TRIGGER__SECRET")

    inbox = TalkativeInbox(options.port, secret)
    say(f"webhook: http://127.0.0.1:{inbox.server_port}")
    model = ChatOpenAI(model="scripted", base_url=scripted_model.start(), api_key=lambda: "unused")
    running = [session(f"reader-{number}", model, inbox, options.url) for number in range(options.agents)]
    calls = 0
    while running := [agent for agent in running if next(agent, "over") is None]:
        calls += len(running)
        say(f"calls so far: {calls}")
        # A real model takes seconds, which is the time that advice has to arrive.
        if options.step:
            sys.stdin.readline()
        else:
            time.sleep(1)


if __name__ == "__main__":
    main()
