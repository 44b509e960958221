// Needs a daemon at URL that observes the agent `observed`, and READ_TOKEN if it has one.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import { test, type TestContext } from "node:test";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, simulateReadableStream, stepCountIs, streamText, tool, wrapLanguageModel } from "ai";
import type { ModelMessage } from "ai";
import { MockLanguageModelV3 } from "ai/test";
import { z } from "zod";
import { type Options, rotwatch } from "./rotwatch.js";

const URL = process.env.URL ?? "http://127.0.0.1:7411";
const WINDOW = 32_000;
const PAGES = 12;
const ANSWER = "The outage began with a full disk.";
const TASK: ModelMessage = { role: "user", content: "Read the log and find the cause." };

/** Asks for PAGES pages after each message from the user, and refuses what a provider would. */
function script({ prompt }: Parameters<MockLanguageModelV3["doGenerate"]>[0]) {
  const total = Math.ceil(JSON.stringify(prompt).length / 4);
  if (total > WINDOW) throw new Error(`prompt is too long: ${total} tokens`);
  const ids = (place: number, type: string) => {
    const content = prompt[place]?.content;
    return Array.isArray(content)
      ? content.flatMap((it) => (it.type === type && "toolCallId" in it ? it.toolCallId : []))
      : [];
  };
  for (let place = 0; place <= prompt.length; place++) {
    assert.deepEqual(ids(place, "tool-result"), ids(place - 1, "tool-call"), "each call needs its result");
  }
  const count = (role: string) => prompt.filter((message) => message.role === role).length;
  const input = JSON.stringify({ page: count("tool") + 1 });
  const isDone = count("tool") >= PAGES * count("user");
  return {
    call: isDone
      ? undefined
      : ({ type: "tool-call", toolCallId: "call_0", toolName: "readLog", input } as const),
    finishReason: { unified: isDone ? "stop" : "tool-calls", raw: undefined } as const,
    usage: {
      inputTokens: { total, noCache: total, cacheRead: 0, cacheWrite: 0 },
      outputTokens: { total: 10, text: 10, reasoning: 0 },
    },
  };
}

const scripted = new MockLanguageModelV3({
  async doGenerate(params) {
    const { call, ...end } = script(params);
    return { ...end, content: [call ?? { type: "text", text: ANSWER }], warnings: [] };
  },
  async doStream(params) {
    const { call, ...end } = script(params);
    const text = [
      { type: "text-start", id: "1" },
      { type: "text-delta", id: "1", delta: ANSWER },
      { type: "text-end", id: "1" },
    ] as const;
    const chunks = [...(call ? [call] : text), { type: "finish", ...end } as const];
    return { stream: simulateReadableStream({ chunks }) };
  },
});

const readLog = tool({
  inputSchema: z.object({ page: z.number() }),
  execute: async ({ page }) =>
    Array.from(
      { length: 200 },
      (_, line) => `worker_${page}_${line} finished the nightly export without any trouble`,
    ),
});
const task = { tools: { readLog }, stopWhen: stepCountIs(50), messages: [TASK] };

/** The long timeout is for a busy machine. */
function watched(options: Options) {
  const middleware = rotwatch({
    url: URL,
    timeoutMs: 60_000,
    contextWindow: WINDOW,
    warn: assert.fail,
    ...options,
  });
  return wrapLanguageModel({ model: scripted, middleware });
}

/** Each call was counted once, and each compaction followed advice of its own. */
async function assertFollowed(agentId: string, calls: number) {
  const headers = { authorization: `Bearer ${process.env.READ_TOKEN}` };
  const response = await fetch(`${URL}/v1/agents/${agentId}/history`, { headers });
  type Report = { cause: string; compaction?: { recommendation_id?: string } };
  const { reports } = (await response.json()) as { reports: Report[] };
  assert.equal(reports.filter((report) => report.cause === "llm_call").length, calls);
  const advised = reports.flatMap(({ compaction }) => (compaction ? [compaction.recommendation_id] : []));
  assert.ok(
    advised.length && advised.every(Boolean) && new Set(advised).size === advised.length,
    `${advised}`,
  );
}

async function serve(context: TestContext, listener: RequestListener) {
  const server = createServer(listener).listen(0, "127.0.0.1");
  await once(server, "listening");
  context.after(() => {
    server.close();
    server.closeAllConnections();
  });
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

test("it overflows without the middleware, and when it is only observed", async () => {
  for (const model of [scripted, watched({ agentId: "observed" })]) {
    await assert.rejects(generateText({ model, ...task }), /too long/);
  }
});

test("a conversation finishes over three runs, with the same middleware or a new one", async () => {
  const options = { agentId: randomUUID(), sessionId: "chat" };
  const [first, messages] = [watched(options), [] as ModelMessage[]];
  for (const model of [first, first, watched(options)]) {
    messages.push(TASK);
    const result = await generateText({ model, ...task, messages });
    assert.equal(result.text, ANSWER);
    messages.push(...result.response.messages);
  }
  assert.doesNotMatch(JSON.stringify(messages), /Removed/);
  await assertFollowed(options.agentId, 3 * (PAGES + 1));
});

test("streams finish side by side", async () => {
  const agentId = randomUUID();
  const texts = [1, 2].map(() => streamText({ model: watched({ agentId }), ...task }).text);
  assert.deepEqual(await Promise.all(texts), [ANSWER, ANSWER]);
  await assertFollowed(agentId, 2 * (PAGES + 1));
});

test("an agent that also exports its spans counts once", async (context) => {
  const authorization = `Bearer ${process.env.ROTWATCH_HTTP__INGEST_TOKEN}`;
  const exporter = new OTLPTraceExporter({ url: `${URL}/v1/traces`, headers: { authorization } });
  const provider = new NodeTracerProvider({ spanProcessors: [new BatchSpanProcessor(exporter)] });
  provider.register();
  context.after(() => provider.shutdown());
  const [agentId, traced] = [randomUUID(), { ...task, experimental_telemetry: { isEnabled: true } }];
  const agents = async () => {
    await provider.forceFlush();
    const headers = { authorization: `Bearer ${process.env.READ_TOKEN}` };
    const response = await fetch(`${URL}/v1/agents?state=all`, { headers });
    return ((await response.json()) as { agents: unknown[] }).agents.length;
  };
  const known = await agents();
  await generateText({ model: watched({ agentId }), ...traced });
  await streamText({ model: watched({ agentId }), ...traced }).text;
  assert.equal(await agents(), known + 2);
  await generateText({ model: scripted, ...traced, stopWhen: stepCountIs(2) });
  assert.equal(await agents(), known + 3, "spans with no middleware still count");
});

test("events whose answer was lost count once", async (context) => {
  let requests = 0;
  const url = await serve(context, async (request, response) => {
    const headers = { authorization: request.headers.authorization ?? "" };
    const answer = await fetch(`${URL}${request.url}`, {
      method: "POST",
      headers,
      body: await buffer(request),
    });
    response.writeHead(++requests > 4 && requests < 12 ? 504 : answer.status).end(await answer.text());
  });
  const [agentId, warnings] = [randomUUID(), [] as string[]];
  await generateText({ model: watched({ agentId, url, warn: (it) => warnings.push(it) }), ...task });
  assert.match(`${warnings}`, /status 504/);
  await assertFollowed(agentId, PAGES + 1);
});

test("a daemon that never answers costs a wait and a warning", async (context) => {
  const [url, warnings] = [await serve(context, () => {}), [] as string[]];
  const model = watched({ agentId: "alone", url, timeoutMs: 100, warn: (it) => warnings.push(it) });
  await generateText({ model, ...task, stopWhen: stepCountIs(2) });
  assert.deepEqual(
    warnings.map((it) => /timeout/.test(it)),
    [true, true],
  );
});
