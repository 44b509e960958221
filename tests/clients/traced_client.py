"""Agents that use the client and also export their telemetry to the same daemon, which is at URL."""

import asyncio
import os
import unittest
from contextlib import contextmanager

import agents
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from openinference.instrumentation.openai import OpenAIInstrumentor as OpenInference
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor as GenAI
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from python_client import MODEL_URL, TASK, URL, all_reports, read_log, scripted_model, watch
from rotwatch import langchain, openai_agents, pydantic_ai

scripted_model.PAGES = 2
CALLS = 3
os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "SPAN_AND_EVENT"

# Neither provider is the global one, and each span reaches the daemon before the client's word of its call.
HEADERS = {"authorization": f"Bearer {os.environ['ROTWATCH_HTTP__INGEST_TOKEN']}"}
TRACES, LOGS = TracerProvider(), LoggerProvider()
TRACES.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{URL}/v1/traces", headers=HEADERS)))
LOGS.add_log_record_processor(SimpleLogRecordProcessor(OTLPLogExporter(f"{URL}/v1/logs", headers=HEADERS)))


@contextmanager
def instrumented(kind):
    kind().instrument(tracer_provider=TRACES, logger_provider=LOGS)
    try:
        yield
    finally:
        kind().uninstrument()


class CountedOnce(unittest.TestCase):
    def assert_once(self, kind, run):
        """`run` takes a list of clients. With none, its spans must count, or the test would show nothing."""
        name, client = watch(kind)
        for clients in ([client], []):
            known = len(all_reports())
            run(clients)
            callers = [it["agent_id"] for it in all_reports()[known:] if it["cause"] == "llm_call"]
            if clients:
                self.assertEqual(callers, [name] * CALLS)
            else:
                self.assertGreaterEqual(len(callers), CALLS)
                self.assertNotIn(name, callers)

    def test_langchain_over_an_instrumented_library(self):
        def agent(clients):
            model = ChatOpenAI(model="scripted", base_url=MODEL_URL, api_key="unused", stream_usage=True)
            return create_agent(model, [read_log], middleware=clients)

        async def stream(clients):
            return [it async for it in agent(clients).astream({"messages": [TASK]}, stream_mode="messages")]

        for kind in (GenAI, OpenInference):
            with self.subTest(kind.__module__), instrumented(kind):
                self.assert_once(langchain.Rotwatch, lambda it: agent(it).invoke({"messages": [TASK]}))
                self.assert_once(langchain.Rotwatch, lambda it: asyncio.run(stream(it)))

    def test_pydantic_ai_with_its_own_spans_and_a_library_s(self):
        async def drain(_, events):
            async for _ in events:
                pass

        def run(clients, **options):
            model = OpenAIChatModel("scripted", provider=OpenAIProvider(MODEL_URL, "unused"))
            spans = Instrumentation(InstrumentationSettings(tracer_provider=TRACES))
            agent = Agent(model, tools=[read_log], capabilities=[*clients, spans])
            asyncio.run(agent.run(TASK, **options))

        with instrumented(OpenInference):
            self.assert_once(pydantic_ai.Rotwatch, run)
            self.assert_once(pydantic_ai.Rotwatch, lambda it: run(it, event_stream_handler=drain))

    def test_openai_agents_over_an_instrumented_library(self):
        def agent(clients):
            provider = AsyncOpenAI(base_url=MODEL_URL, api_key="unused")
            model = agents.OpenAIChatCompletionsModel("scripted", provider)
            model = clients[0].watch(model) if clients else model
            settings = agents.ModelSettings(include_usage=True)
            return agents.Agent(
                "reader", model=model, model_settings=settings, tools=[agents.function_tool(read_log)]
            )

        async def stream(clients):
            return [it async for it in agents.Runner.run_streamed(agent(clients), TASK).stream_events()]

        agents.set_trace_processors([])
        with instrumented(GenAI):
            self.assert_once(
                openai_agents.Rotwatch, lambda it: asyncio.run(agents.Runner.run(agent(it), TASK))
            )
            self.assert_once(openai_agents.Rotwatch, lambda it: asyncio.run(stream(it)))


if __name__ == "__main__":
    unittest.main(warnings="ignore")
