// Middleware for the Vercel AI SDK that reports a context to rotwatch and evicts what it is advised to.
// Copy this file into your project.

import { createHash, randomUUID } from "node:crypto";
import { trace } from "@opentelemetry/api";
import type { LanguageModelMiddleware } from "ai";

type Request = Parameters<NonNullable<LanguageModelMiddleware["wrapGenerate"]>>[0];
type Params = Request["params"];
type Usage = Awaited<ReturnType<Request["doGenerate"]>>["usage"];
type Event = Record<string, unknown>;

interface Report {
  sequence: number;
  policy: { mode: string };
  model: { context_window: number; limit_tokens?: number | null };
  context: { projected_tokens: number };
  recommendations: {
    id: string;
    attempt: number;
    trigger: boolean;
    action: string;
    evict?: string[] | null;
  }[];
}

/** One piece of a prompt. `replace` edits a copy of it. */
interface Part {
  kind: "system" | "tools" | "task" | "message" | "reply" | "tool_result";
  text: string;
  call?: { tool: string; call_id: string; arguments: unknown; error: boolean };
  replace?: (text: string) => void;
}

export interface Options {
  agentId: string;
  /** The conversation's id. The default is a random one. */
  sessionId?: string;
  url?: string;
  /** The daemon's ingest token. The default is `ROTWATCH_HTTP__INGEST_TOKEN`. */
  token?: string;
  /** The longest wait for the daemon. */
  timeoutMs?: number;
  /** For a model that the daemon doesn't know. */
  contextWindow?: number;
  warn?: (message: string) => void;
}

const EVICTED = "[Removed to save context.]";
const COMPACTIONS = ["compact_context", "immediate_context_reset"];
const EVICTIONS = ["evict_chunks", "truncate_context"];
// These keep an event and a request within the daemon's limits.
const TEXT_CHARS = 1_000_000;
const BATCH_CHARS = 4_000_000;
const BATCH_EVENTS = 1000;
const BACKLOG_EVENTS = 10_000;
// Sizes are estimates, so a prompt counts as fitting only up to this share of the limit.
const SAFE_SHARE = 0.9;

/** Make one for each conversation. Keep it for the conversation's later runs, or make another with its id. */
export function rotwatch(options: Options): LanguageModelMiddleware {
  const session = new Session(options);
  return {
    specificationVersion: "v3",
    transformParams: ({ params, model }) => session.before(params, model.modelId),
    async wrapGenerate({ doGenerate }) {
      const result = await session.call(doGenerate);
      await session.after(counts(result.usage));
      return result;
    },
    async wrapStream({ doStream }) {
      const result = await session.call(doStream);
      const watcher: typeof result.stream = result.stream.pipeThrough(
        new TransformStream({
          async transform(part, output) {
            if (part.type === "finish" && part.usage.inputTokens.total)
              await session.after(counts(part.usage));
            if (part.type === "error") await session.after(failure(part.error));
            output.enqueue(part);
          },
        }),
      );
      return { ...result, stream: watcher };
    },
  };
}

class Session {
  private readonly id: string;
  private backlog: string[] = [];
  private seen = new Set<string>();
  private readonly evicted = new Set<string>();
  private readonly handled = new Set<string>();
  /** Whether each listed recommendation is still to be acted on. */
  private listed = new Map<string, boolean>();
  private model: Event = {};
  private mustRestate = true;
  private answered = false;
  private sequence = 0;
  private time = 0;

  constructor(private readonly options: Options) {
    this.id = options.sessionId ?? randomUUID();
  }

  async before(params: Params, model: string): Promise<Params> {
    this.model = {
      model,
      context_window: this.options.contextWindow,
      max_output_tokens: params.maxOutputTokens,
    };
    const { prompt, parts } = split(params);
    let report = await this.ask(parts);
    // Each call adds a report, so a count that falls short shows a session that has expired.
    if (report && report.sequence < this.sequence) {
      this.mustRestate = true;
      this.answered = false;
      report = await this.ask(parts);
    }
    this.sequence = report?.sequence ?? this.sequence;
    if (report?.policy.mode === "enforce") this.follow(report, parts);
    this.answered = report !== undefined;
    for (const id of this.evicted) parts.get(id)?.replace?.(EVICTED);
    return { ...params, prompt };
  }

  async after(outcome: Event): Promise<void> {
    if (outcome.input_tokens) this.sequence += 1;
    else if (!outcome.error) return;
    this.queue({ type: "llm_call", call_id: randomUUID(), ...this.model, ...outcome });
    // A daemon that has just failed to answer isn't waited for twice.
    if (this.answered) await this.send("events");
  }

  async call<T>(model: () => PromiseLike<T>): Promise<T> {
    // If telemetry is on, this is the call's span. The mark keeps the daemon from counting the call twice.
    trace.getActiveSpan()?.setAttribute("rotwatch.reported_as", this.options.agentId);
    try {
      return await model();
    } catch (error) {
      await this.after(failure(error));
      throw error;
    }
  }

  private async ask(parts: Map<string, Part>): Promise<Report | undefined> {
    if (this.backlog.length > BACKLOG_EVENTS) {
      this.warn(`dropped ${this.backlog.splice(0).length} undelivered events`);
      this.mustRestate = true;
    }
    // An earlier run may have told the daemon of this history, so what it holds is replaced.
    const restates = this.mustRestate;
    const gone = restates ? [...this.seen, ...parts.keys()] : [...this.seen].filter((id) => !parts.has(id));
    this.queue({ type: "model_changed", ...this.model });
    if (gone.length)
      this.queue({ type: "chunks_removed", chunk_ids: gone, tokens_after: restates ? 0 : null });
    const unread = unreadIds(parts);
    for (const [id, { kind, text, call }] of parts) {
      const isNew = !this.seen.has(id);
      const fits = text.length <= TEXT_CHARS;
      if (call && isNew && unread.includes(id)) {
        const result = fits ? { result: text } : { result_tokens: tokens(text) };
        this.queue({ type: "tool_call", ...call, call_id: id, ...result });
      } else if (text && (isNew || restates) && !this.evicted.has(id)) {
        const content = fits ? { text } : { tokens: tokens(text) };
        // The daemon takes a `reply` as counted by its call, which a restated one isn't.
        this.queue({
          type: "chunk",
          chunk_id: id,
          kind: restates && kind === "reply" ? "message" : kind,
          ...content,
        });
      }
    }
    this.seen = new Set(parts.keys());
    this.mustRestate = false;
    return this.send("advice");
  }

  /** Follows the first trigger that it can. */
  private follow(report: Report, parts: Map<string, Part>): void {
    const all = report.recommendations.map((advice) => ({
      ...advice,
      key: `${advice.id} ${advice.attempt}`,
    }));
    // Advice that is new since an answer went missing may have triggered in that answer.
    this.listed = new Map(
      all.map(({ key, trigger }) => [key, trigger || (this.listed.get(key) ?? !this.answered)]),
    );
    for (const { key, id, action, evict } of all) {
      if (!this.listed.get(key) || this.handled.has(key)) continue;
      this.handled.add(key);
      const followed = [...COMPACTIONS, ...EVICTIONS].includes(action);
      const named = action === "immediate_context_reset" ? [...parts.keys()] : (evict ?? []);
      const chosen = followed ? this.removable(named, report, parts) : [];
      const result = chosen.length ? "applied" : followed ? "failed" : "skipped";
      this.queue({ type: "recommendation_result", recommendation_id: id, result });
      if (!chosen.length) continue;
      for (const chunk of chosen) this.evicted.add(chunk);
      const kept = [...parts.keys()].filter((chunk) => !this.evicted.has(chunk));
      return COMPACTIONS.includes(action)
        ? this.queue({ type: "compacted", kept_chunk_ids: kept, recommendation_id: id })
        : this.queue({ type: "chunks_removed", chunk_ids: chosen });
    }
  }

  private removable(named: string[], report: Report, parts: Map<string, Part>): string[] {
    const text = (id: string) => parts.get(id)?.text ?? "";
    const question = [...parts].findLast(([, part]) => part.kind === "message")?.[0];
    const unread = unreadIds(parts);
    const all = named.filter(
      (id) =>
        parts.get(id)?.replace &&
        id !== question &&
        !this.evicted.has(id) &&
        text(id).length > EVICTED.length,
    );
    // The model would only ask again for a result that it hasn't read, so one goes only if it must.
    const read = all.filter((id) => !unread.includes(id));
    const left = read.reduce((size, id) => size - tokens(text(id)), report.context.projected_tokens);
    return left > SAFE_SHARE * (report.model.limit_tokens ?? report.model.context_window) ? all : read;
  }

  private queue(event: Event): void {
    const { agentId } = this.options;
    // The daemon orders a session's events by time, so a clock that steps back mustn't show.
    this.time = Math.max(this.time, Date.now());
    const identity = { agent_id: agentId, agent_name: agentId, session_id: this.id };
    // Half of a surrogate pair, as a cut string may end in, isn't text to the daemon.
    const whole = (_: string, value: unknown) =>
      typeof value === "string" ? Buffer.from(value).toString() : value;
    this.backlog.push(
      JSON.stringify({ ...event, ...identity, event_id: randomUUID(), timestamp: this.time }, whole),
    );
  }

  /** Never throws. What may not have arrived is kept, and its `event_id` makes it safe to send again. */
  private async send(route: "advice" | "events"): Promise<Report | undefined> {
    const { url = "http://127.0.0.1:7411", timeoutMs = 2000 } = this.options;
    const token = this.options.token ?? process.env.ROTWATCH_HTTP__INGEST_TOKEN;
    const headers: Record<string, string> = token ? { authorization: `Bearer ${token}` } : {};
    const signal = AbortSignal.timeout(timeoutMs);
    let answer: Partial<Report> | undefined;
    try {
      while (this.backlog.length) {
        let chars = 0;
        const fits = (line: string, place: number) => (chars += line.length) <= BATCH_CHARS || place === 0;
        const batch = new Set(this.backlog.slice(0, BATCH_EVENTS).filter(fits));
        const asks = route === "advice" && batch.size === this.backlog.length;
        const path = asks ? `advice?timeout=${Math.min(timeoutMs / 1000, 60)}` : "events";
        const request = {
          method: "POST",
          headers,
          body: [...batch].join("\n"),
          signal,
          redirect: "error",
        } as const;
        const response = await fetch(`${url.replace(/\/$/, "")}/v1/${path}`, request);
        const body = await response.text();
        const problem = `status ${response.status}: ${body.slice(0, 300)}`;
        // The same events would be refused again, and would hold up all that follow.
        if ([400, 413].includes(response.status)) this.warn(problem);
        else if (!response.ok) throw new Error(problem);
        this.backlog = this.backlog.filter((line) => !batch.has(line));
        answer = asks && response.ok ? JSON.parse(body) : undefined;
      }
      if (answer && !(answer.policy && answer.recommendations)) throw new Error("the answer isn't a report");
      return answer as Report | undefined;
    } catch (error) {
      this.warn(error instanceof Error && error.cause ? `${error} (${error.cause})` : String(error));
      return undefined;
    }
  }

  private warn(problem: string): void {
    (this.options.warn ?? console.warn)(`going on without rotwatch: ${problem}`);
  }
}

/** A copy of the prompt, and its parts. They are named by content, since ids like `call_0` repeat. */
function split(params: Params): { prompt: Params["prompt"]; parts: Map<string, Part> } {
  const parts = new Map<string, Part>();
  const copies = new Map<string, number>();
  const add = (part: Part) => {
    const name = createHash("sha256").update(JSON.stringify(part)).digest("hex").slice(0, 16);
    copies.set(name, (copies.get(name) ?? 0) + 1);
    parts.set(`${name}-${copies.get(name)}`, part);
  };
  if (params.tools?.length) add({ kind: "tools", text: JSON.stringify(params.tools) });
  const inputs = new Map<string, unknown>();
  let answered = false;
  const prompt = params.prompt.map((message) => {
    if (message.role === "system") {
      add({ kind: "system", text: message.content });
      return message;
    }
    if (message.role === "assistant") {
      add({ kind: "reply", text: "" });
      answered = true;
    }
    const content = message.content.map((original) => {
      const part = { ...original };
      if (part.type === "tool-call") {
        inputs.set(part.toolCallId, part.input);
      } else if (part.type === "text" && !answered) {
        add({ kind: "task", text: part.text });
      } else if (part.type === "text") {
        const kind = message.role === "user" ? "message" : "reply";
        add({ kind, text: part.text, replace: (text) => (part.text = text) });
      } else if (part.type === "tool-result" && message.role === "tool" && "value" in part.output) {
        const { output, toolName: tool, toolCallId: call_id } = part;
        const value =
          output.type === "content"
            ? output.value.map((it) => ("text" in it ? it.text : "")).join("")
            : output.value;
        add({
          kind: "tool_result",
          text: typeof value === "string" ? value : (JSON.stringify(value) ?? ""),
          call: { tool, call_id, arguments: inputs.get(call_id), error: output.type.startsWith("error") },
          // The result stays, emptied: a provider refuses a tool call that has none.
          replace: (text) => (part.output = { type: "text", value: text }),
        });
      }
      return part;
    });
    return { ...message, content } as typeof message;
  });
  return { prompt, parts };
}

/** What has come since the model's last turn. */
function unreadIds(parts: Map<string, Part>): string[] {
  return [...parts.keys()].slice([...parts.values()].findLastIndex((part) => part.kind === "reply") + 1);
}

function tokens(text: string): number {
  return Math.floor(Buffer.byteLength(text) / 4);
}

function counts({ inputTokens, outputTokens }: Usage): Event {
  return {
    input_tokens: inputTokens.total,
    cache_read_tokens: inputTokens.cacheRead,
    cache_write_tokens: inputTokens.cacheWrite,
    output_tokens: outputTokens.total,
    reasoning_tokens: outputTokens.reasoning,
  };
}

/** The daemon knows providers' words for an overflow. */
function failure(error: unknown): Event {
  return { error: String(error instanceof Error ? error : JSON.stringify(error)).slice(0, 2000) };
}
