"""The Python client against a real daemon: its core with no framework, then each framework.

The daemon is at URL, with both tokens, and observes the agent `observed`.
"""

import asyncio
import http.client
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import unittest
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

from rotwatch import Client, Part, Usage
from rotwatch.conversation import Conversation
from rotwatch.prompt import by_chunk_id

sys.path.append(str(Path(__file__).parents[2] / "examples/langchain"))
import scripted_model
from scripted_model import ANSWER, PAGES, WINDOW, read_log

URL = os.environ["URL"]
MODEL_URL = scripted_model.start()
TASK = "Read the log and find the cause."


def watch(kind=Client, name=None, **options):
    """A client for an agent of its own. The long timeout is for a busy machine."""
    name = name or uuid.uuid4().hex
    client = kind(name, **{"url": URL, "timeout": 60, "context_window": WINDOW, **options})
    return name, client


def all_reports():
    found, query = [], ""
    while True:
        headers = {"authorization": f"Bearer {os.environ['READ_TOKEN']}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{URL}/v1/reports{query}", None, headers)
        ) as page:
            page = json.load(page)
        found += page["reports"]
        if not page["more"]:
            return found
        query = f"?after={page['next']}"


def reports(agent):
    return [report for report in all_reports() if report["agent_id"] == agent]


def calls(agent):
    return [report for report in reports(agent) if report["cause"] == "llm_call"]


class Agent:
    """A loop with no framework, whose tool calls all have the id `call_0`."""

    def __init__(self, client, session_id=None):
        self.client, self.session_id = client, session_id
        self.parts = [Part("system", "You investigate outages."), Part("user", TASK)]

    def step(self, result=None):
        with self.client.call(self.parts, model="scripted", session_id=self.session_id) as call:
            self.sent = [call.replacements.get(place, part.text) for place, part in enumerate(self.parts)]
            tokens = sum(4 + len(text) // 4 for text in self.sent)
            if tokens > WINDOW:
                raise OverflowError("prompt is too long")
            call.usage = Usage(tokens, 10)
        page = len(self.parts) // 2
        result = result or read_log(page)
        self.parts += [Part("reply", ""), Part("result", result, "read_log", "call_0", {"page": page})]
        return call

    def run(self, steps=PAGES + 1):
        return [self.step() for _ in range(steps)]


class Relay(ThreadingHTTPServer):
    """Stands before the daemon. In the mode `down` it passes nothing on, and in `mute` nothing back."""

    def __init__(self, test):
        super().__init__(("127.0.0.1", 0), RelayHandler)
        self.mode, self.url, self.rename = "up", f"http://127.0.0.1:{self.server_port}", (b"", b"")
        threading.Thread(target=self.serve_forever, daemon=True).start()
        test.addCleanup(self.server_close)
        test.addCleanup(self.shutdown)


class RelayHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).replace(*self.server.rename)
        if (mode := self.server.mode) == "down":
            return
        daemon = http.client.HTTPConnection(URL.removeprefix("http://"))
        daemon.request("POST", self.path, body, {"authorization": self.headers["authorization"]})
        answer = daemon.getresponse()
        body = b'{"hello": 1}' if mode == "foreign" else answer.read()
        daemon.close()
        if mode != "mute":
            self.send_response(answer.status)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Case(unittest.TestCase):
    def assert_followed(self, agent, sessions, calls_each):
        """Each session counted every call once, and compacted only on advice, once for each."""
        by_session = {}
        for report in reports(agent):
            by_session.setdefault(report["session_id"], []).append(report)
        self.assertEqual(len(by_session), sessions)
        for own in by_session.values():
            self.assertEqual(sum(it["cause"] == "llm_call" for it in own), calls_each)
            advised = [it["compaction"]["recommendation_id"] for it in own if it.get("compaction")]
            self.assertTrue(advised and all(advised), advised)
            self.assertEqual(len(set(advised)), len(advised))
        return set(by_session)


class Core(Case):
    def test_it_keeps_the_task_and_the_unread_result_and_leaves_the_history_whole(self):
        name, client = watch()
        agent = Agent(client)
        with self.assertNoLogs("rotwatch", logging.WARNING):
            for _ in range(3 * PAGES):
                call = agent.step()
                self.assertEqual([agent.sent[1], agent.sent[-1]], [TASK, agent.parts[-3].text])
        self.assert_followed(name, 1, 3 * PAGES)
        client.end(call.session_id, "success")
        totals = reports(name)[-1]["session"]
        self.assertEqual([totals["outcome"], totals["tool_calls"]], ["success", 3 * PAGES - 1])

    def test_a_trigger_is_followed_once_and_advice_that_is_only_listed_is_not(self):
        parts = by_chunk_id([Part("user", TASK), *(Part("reply", read_log(page)) for page in range(3))])
        conversation = Conversation()

        def follows(**triggers):
            common = {"attempt": 1, "action": "evict_chunks", "reason": "", "evict": list(parts)}
            report = {
                "policy": {"mode": "enforce"},
                "model": {"context_window": WINDOW},
                "context": {"projected_tokens": 9000},
                "recommendations": [{"id": id, "trigger": it, **common} for id, it in triggers.items()],
            }
            conversation.begin(parts, restate=False)
            plan, _ = conversation.plan(report)
            return plan and plan.advice["id"]

        follows()
        self.assertEqual(follows(listed=False, first=True, second=True), "first")
        self.assertEqual(follows(listed=False, first=True, second=False), "second")
        conversation.begin(parts, restate=False)
        self.assertEqual(follows(listed=False, first=False, missed=False), "missed")
        self.assertIsNone(follows(listed=False, missed=False, later=False))

    def test_an_observed_session_is_left_alone(self):
        _, client = watch(name="observed")
        self.assertRaises(OverflowError, Agent(client).run)
        self.assertFalse([it for it in reports("observed") if it.get("result") or it.get("compaction")])
        self.assertEqual(calls("observed")[-1]["error"], "context_overflow")

    def test_conversations_that_are_word_for_word_alike_stay_apart(self):
        name, client = watch()
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: Agent(client).run(), range(4)))
        self.assert_followed(name, 4, PAGES + 1)

    def test_calls_at_once_under_one_id_are_different_sessions(self):
        _, client = watch()
        one, two = (client.call([Part("user", text)], session_id="s") for text in ("One", "Two"))
        with one, two:
            self.assertEqual([one.session_id == "s", two.session_id == "s"], [True, False])

    def test_a_conversation_moves_between_processes(self):
        name, first = watch()
        agent, second = Agent(first, "s"), watch(name=name)[1]
        for agent.client in (first, second, first, second):
            agent.run(PAGES)
        first.end("s")
        totals = reports(name)[-1]["session"]
        self.assertEqual([totals["llm_calls"], totals["tool_calls"]], [4 * PAGES, 4 * PAGES - 1])

    def test_a_long_history_is_cut_before_its_first_call(self):
        agent = Agent(watch()[1])
        for page in range(3 * PAGES):
            agent.parts += [Part("reply", read_log(page)), Part("user", f"And after page {page}, what then?")]
        self.assertTrue(agent.step().replacements)
        self.assertEqual(agent.sent[-1], agent.parts[-3].text)

    def test_a_daemon_that_lost_the_session_is_told_it_again(self):
        relay = Relay(self)
        agent = Agent(watch(url=relay.url)[1], "before")
        agent.run(5)
        relay.rename = b'"before"', b'"after"'
        report = agent.step().report
        self.assertAlmostEqual(report["context"]["tokens_by_kind"]["tool_result"], 15_000, delta=1000)
        agent.run()

    def test_what_the_agent_trims_itself_leaves_the_context(self):
        agent = Agent(watch()[1], "s")
        agent.run(5)
        del agent.parts[2:8]
        self.assertAlmostEqual(agent.step().report["context"]["projected_tokens"], 6000, delta=500)

    def test_a_result_that_could_never_fit_is_replaced(self):
        agent = Agent(watch()[1])
        agent.step("word \ud800" * 3_000_000)
        agent.step()
        self.assertIn("too large", agent.sent[-1])

    def test_a_refusal_teaches_the_window_and_the_retry_fits(self):
        name, client = watch(context_window=1_000_000)
        agent = Agent(client)
        self.assertRaises(OverflowError, agent.run)
        agent.step()
        self.assertEqual(len({report["session_id"] for report in reports(name)}), 1)

    def test_a_summary_takes_the_place_of_what_is_evicted(self):
        async def later(text):
            return f"{text.count('worker_')} lines, all fine"

        for summarize in (later, lambda text: asyncio.run(later(text))):
            agent = Agent(watch(summarize=summarize)[1])
            last = agent.run()[-1]
            self.assertTrue([text for text in agent.sent if text.endswith("00 lines, all fine")])
            self.assertTrue(last.report["context"]["tokens_by_kind"]["summary"])

    def test_a_summary_that_fails_or_saves_nothing_still_evicts(self):
        for summarize in (lambda _: 1 / 0, lambda text: text):
            with self.assertLogs("rotwatch", logging.WARNING):
                Agent(watch(summarize=summarize)[1]).run()

    def test_an_outage_warns_and_what_was_missed_counts_once(self):
        for mode in ("down", "mute", "foreign"):
            with self.subTest(mode):
                relay = Relay(self)
                name, client = watch(url=relay.url)
                agent = Agent(client)
                agent.run(2)
                relay.mode = mode
                with self.assertLogs("rotwatch", logging.WARNING):
                    agent.run(8)
                relay.mode = "up"
                agent.run(3)
                self.assert_followed(name, 1, 13)

    def test_a_conversation_that_ended_in_an_outage_is_delivered_later(self):
        relay = Relay(self)
        name, client = watch(url=relay.url)
        relay.mode = "down"
        with self.assertLogs("rotwatch", logging.WARNING):
            Agent(client, "over").run(3)
            client.end("over")
        relay.mode = "up"
        Agent(client, "next").step()
        for _ in range(600):
            if len(calls(name)) == 4:
                return
            time.sleep(0.1)
        self.fail("its calls never came")

    def test_a_backlog_past_its_limit_is_dropped_and_the_context_told_again(self):
        relay = Relay(self)
        agent = Agent(watch(url=relay.url)[1])
        relay.mode = "down"
        with self.assertLogs("rotwatch") as logs, patch("rotwatch.connection.BACKLOG_BYTES", 50_000):
            agent.run(8)
        self.assertIn("dropped", str(logs.output))
        relay.mode = "up"
        agent.run()

    def test_a_daemon_that_never_answers_costs_a_wait_and_a_warning(self):
        async def call_async(client):
            async with client.call([Part("user", TASK)]) as call:
                return call

        with socket.create_server(("127.0.0.1", 0)) as silent:
            url = f"http://127.0.0.1:{silent.getsockname()[1]}"
            for make_call in (lambda it: Agent(it).step(), lambda it: asyncio.run(call_async(it))):
                with self.assertLogs("rotwatch") as logs:
                    self.assertIsNone(make_call(watch(url=url, timeout=0.1)[1]).report)
                self.assertIn("timed out", str(logs.output))

    def test_a_wrong_token_is_named_in_a_warning(self):
        with self.assertLogs("rotwatch") as logs:
            Agent(watch(token=os.environ["READ_TOKEN"])[1]).step()
        self.assertIn("401", str(logs.output))

    def test_bad_options_are_refused_at_once(self):
        for option, value in {"url": "localhost:7411", "timeout": 0, "token": "secret\n"}.items():
            self.assertRaisesRegex(ValueError, option, watch, **{option: value})

    def test_the_core_needs_only_the_standard_library(self):
        source = Path(__file__).parents[2] / "clients/python/src"
        subprocess.run([sys.executable, "-SBc", "import rotwatch"], cwd=source, check=True)


class LangChain(Case):
    def agent(self, middleware, tools=(read_log,), **options):
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI

        model = ChatOpenAI(model="scripted-local", base_url=MODEL_URL, api_key="unused", stream_usage=True)
        return create_agent(model, tools, system_prompt="You investigate.", middleware=middleware, **options)

    def watch(self):
        from rotwatch.langchain import Rotwatch

        return watch(Rotwatch)

    def test_it_overflows_without_the_client(self):
        self.assertRaisesRegex(Exception, "too long", self.agent([]).invoke, {"messages": [TASK]})

    def test_a_thread_finishes_over_two_runs(self):
        from langgraph.checkpoint.memory import InMemorySaver

        name, client = self.watch()
        agent = self.agent([client], checkpointer=InMemorySaver())
        for _ in range(2):
            messages = agent.invoke({"messages": [TASK]}, {"configurable": {"thread_id": 7}})["messages"]
        self.assertEqual([messages[2].text, messages[-1].text], [read_log(1), ANSWER])
        self.assertEqual(self.assert_followed(name, 1, 2 * PAGES + 2), {"7"})

    def test_async_streams_finish_side_by_side(self):
        name, client = self.watch()
        agent = self.agent([client])

        async def stream(task):
            return [it async for it, _ in agent.astream({"messages": [task]}, stream_mode="messages")]

        async def both():
            return await asyncio.gather(stream(TASK), stream(TASK))

        for chunks in asyncio.run(both()):
            self.assertIn(ANSWER, [chunk.text for chunk in chunks])
        self.assert_followed(name, 2, PAGES + 1)

    def test_a_sub_agent_on_the_same_thread_has_a_session_of_its_own(self):
        from langchain_core.tools import tool

        name, client = self.watch()
        helper = self.agent([client])

        @tool("read_log")
        def delegate(page: int) -> str:
            """Has a helper read the first page."""
            return helper.invoke({"messages": [TASK]})["messages"][-1].text if page == 1 else read_log(page)

        self.agent([client], [delegate]).invoke({"messages": [TASK]}, {"configurable": {"thread_id": "t"}})
        self.assertEqual(sum(it["session_id"] == "t" for it in calls(name)), PAGES + 1)
        self.assertEqual(len({it["session_id"] for it in calls(name)}), 2)

    def test_only_the_text_of_a_reply_is_replaced(self):
        from langchain_core.messages import AIMessage
        from rotwatch.langchain import _with_text

        thinking, use = {"type": "thinking", "signature": "s"}, {"type": "tool_use", "id": "t"}
        reply = AIMessage([thinking, {"type": "text", "text": "Long"}, use, "Longer"])
        self.assertEqual(_with_text(reply, "-").content, [thinking, {"type": "text", "text": "-"}, use])

    def test_cache_writes_that_are_split_by_lifetime_are_counted(self):
        from langchain.agents.middleware import ModelResponse
        from langchain_core.messages import AIMessage
        from rotwatch.langchain import _usage

        split = {"cache_creation": 0, "ephemeral_5m_input_tokens": 30, "ephemeral_1h_input_tokens": 50}
        counts = {"input_tokens": 99, "output_tokens": 1, "total_tokens": 100, "input_token_details": split}
        usage = _usage(ModelResponse([AIMessage("", usage_metadata=counts)]))
        self.assertEqual([usage.cache_write_tokens, usage.cache_write_1h_tokens], [80, 50])


class PydanticAI(Case):
    def agent(self, capabilities):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel("scripted-local", provider=OpenAIProvider(MODEL_URL, "unused"))
        return Agent(model, instructions="You investigate.", tools=[read_log], capabilities=capabilities)

    def watch(self, **options):
        from rotwatch.pydantic_ai import Rotwatch

        return watch(Rotwatch, **options)

    def test_it_overflows_without_the_client(self):
        self.assertRaisesRegex(Exception, "too long", asyncio.run, self.agent([]).run(TASK))

    def test_a_conversation_finishes_over_two_runs(self):
        name, client = self.watch()
        agent = self.agent([client])
        result = agent.run_sync(TASK, message_history=agent.run_sync(TASK).all_messages())
        self.assertEqual([result.all_messages()[2].parts[0].content, result.output], [read_log(1), ANSWER])
        self.assert_followed(name, 1, 2 * PAGES + 2)

    def test_long_replies_are_evicted_too(self):
        from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart

        replies = [ModelResponse([TextPart(read_log(page))]) for page in range(PAGES)]
        history = [ModelRequest.user_text_prompt(TASK), *replies]
        with patch("scripted_model.PAGES", 0):
            self.assertEqual(
                self.agent([self.watch()[1]]).run_sync(TASK, message_history=history).output, ANSWER
            )

    def test_streams_finish_side_by_side_with_summaries(self):
        async def summarize(_):
            return "Nothing of note."

        async def drain(_, events):
            async for _ in events:
                pass

        name, client = self.watch(summarize=summarize)
        agent = self.agent([client])

        async def both():
            return await asyncio.gather(*(agent.run(TASK, event_stream_handler=drain) for _ in range(2)))

        self.assertEqual([result.output for result in asyncio.run(both())], [ANSWER, ANSWER])
        self.assert_followed(name, 2, PAGES + 1)
        self.assertTrue(calls(name)[-1]["context"]["tokens_by_kind"]["summary"])


class OpenAIAgents(Case):
    def setUp(self):
        import agents
        from openai import AsyncOpenAI
        from rotwatch.openai_agents import Rotwatch

        # Tracing stays on, since it carries `group_id`, but has nowhere to send to.
        agents.set_trace_processors([])
        provider = AsyncOpenAI(base_url=MODEL_URL, api_key="unused")
        agents.set_default_openai_client(provider, use_for_tracing=False)
        agents.set_default_openai_api("chat_completions")
        self.sdk, self.model = agents, agents.OpenAIChatCompletionsModel("scripted", provider)
        self.name, self.client = watch(Rotwatch)

    def agent(self, model):
        tools = [self.sdk.function_tool(read_log)]
        return self.sdk.Agent("reader", instructions="You investigate.", model=model, tools=tools)

    def test_it_overflows_without_the_client(self):
        run = self.sdk.Runner.run(self.agent(self.model), TASK, max_turns=20)
        self.assertRaisesRegex(Exception, "too long", asyncio.run, run)

    def test_a_session_finishes_over_two_runs(self):
        agent, session = self.agent(self.client.watch("scripted")), self.sdk.SQLiteSession("s")
        for _ in range(2):
            result = self.sdk.Runner.run_sync(agent, TASK, session=session, max_turns=20)
        self.assertEqual(result.final_output, ANSWER)
        self.assert_followed(self.name, 1, 2 * PAGES + 2)

    def test_long_replies_and_messages_are_evicted_too(self):
        history = [{"role": "user", "content": TASK}]
        for page in range(PAGES):
            content = [{"type": "output_text", "text": read_log(page), "annotations": []}]
            history += [
                {
                    "type": "message",
                    "role": "assistant",
                    "id": "m",
                    "status": "completed",
                    "content": content,
                },
                {"role": "user", "content": [{"type": "input_text", "text": read_log(-page - 1)}]},
            ]
        with patch("scripted_model.PAGES", 0):
            result = self.sdk.Runner.run_sync(self.agent(self.client.watch(self.model)), history)
        self.assertEqual(result.final_output, ANSWER)

    def test_streams_finish_side_by_side_under_their_group_ids(self):
        agent = self.agent(self.client.watch(self.model))

        async def stream(group):
            config = self.sdk.RunConfig(group_id=group)
            result = self.sdk.Runner.run_streamed(agent, TASK, max_turns=20, run_config=config)
            async for _ in result.stream_events():
                pass
            return result.final_output

        async def both():
            return await asyncio.gather(stream("a"), stream("b"))

        self.assertEqual(asyncio.run(both()), [ANSWER, ANSWER])
        self.assertEqual(self.assert_followed(self.name, 2, PAGES + 1), {"a", "b"})


if __name__ == "__main__":
    # The frameworks warn of their own unclosed streams, which would bury a failure.
    unittest.main(warnings="ignore")
