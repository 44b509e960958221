// One agent's page: why it is sick, and what to do.

import { agentLink, fleetLink, lastFleetLink, sessionLink } from "./address.js";
import { get } from "./api.js";
import { scoreChart, tokenChart } from "./charts.js";
import { h } from "./dom.js";
import { lenses } from "./lenses.js";
import { agentTable, bySession, pager, triggerList } from "./lists.js";
import {
  badge, brief, card, counted, dollars, limitOf, meter, moment, note, number, percent, sentence, spend, when, words,
} from "./parts.js";

const REPORTS = 500;
const TRIGGERS = 5;
const RELATIVES = 10;
const CHUNKS_SHOWN = 8;

/** As `fleetPage`. With no `session`, it follows the agent's latest. */
export function agentPage(address) {
  const { id = "", session } = address;
  const most = Number(address.reports) || REPORTS;
  const link = (changes) => agentLink({ ...address, ...changes });
  const latestFirst = { state: "all", sort: "seen_at", limit: RELATIVES };
  let known = [];
  return async () => {
    // In the query, an id may be any text at all.
    const report = await get("agents/-", { agent_id: id, session_id: session });
    const which = { agent_id: id, session_id: report.session_id ?? "" };
    if (known[0]?.session_id !== report.session_id) known = [];
    const [reports, own, parent, { triggers }, children, sessions] = await Promise.all([
      catchUp(known, which, most),
      get("agents", { ...which, state: "all" }),
      report.parent_agent_id && get("agents/-/parent", which),
      get("triggers", { ...which, sort: "timestamp", limit: TRIGGERS }),
      get("agents", { ...latestFirst, parent_agent_id: id, parent_session_id: which.session_id, cursor: address.sub_agents }),
      get("agents", { ...latestFirst, agent_id: id, cursor: address.sessions }),
    ]);
    known = reports.length ? reports : [report];
    // An expiry repeats the report before it, and is nothing that the agent did.
    const charted = known.filter(({ cause }, at) => cause !== "expired" || at === 0);
    const earlier = known.length >= most && h("a", { href: link({ reports: most * 4 }) }, "Show more");
    const [row] = own.agents;
    const relatives = (title, cursorName, { agents, next_cursor }, name) =>
      card(title, agentTable(agents, name), pager(address[cursorName], next_cursor, (cursor) => link({ [cursorName]: cursor })));
    // A card that may be absent has a box of its own, so that the others keep their elements.
    return (widths) => [
      heading(report, row, parent?.agents[0]),
      h(
        "div.columns",
        h(
          "div",
          card("Advice", advice(report, row)),
          card("Score", scoreChart(charted, widths.column), earlier && note(`The last ${number(most)} reports. `, earlier)),
          card("Tokens", tokenChart(charted, widths.column)),
        ),
        h("div", contents(report), cost(report, row), triggers.length > 0 && card("Recent triggers", triggerList(triggers))),
      ),
      lenses(report),
      h("div", children.agents.length > 0 && relatives("Sub-agents", "sub_agents", children)),
      h("div", (address.sessions || sessions.agents.length > 1) && relatives("Sessions", "sessions", sessions, bySession(row.session_id))),
    ];
  };
}

/** The latest `most` reports, the oldest first. Only those from the last `known` one on are fetched. */
async function catchUp(known, which, most) {
  const [since, fresh] = [known.at(-1)?.timestamp, []];
  let cursor;
  do {
    const page = await get("agents/-/history", { ...which, since, cursor, limit: REPORTS });
    fresh.push(...page.reports);
    cursor = page.next_cursor;
  } while (cursor && fresh.length < most);
  return [...known.filter((report) => report.timestamp < since), ...fresh.reverse()].slice(-most);
}

function heading(report, row, parent) {
  const { agent_name, parent_agent_id, session_id, labels, model, policy } = report;
  const state = row.state === "live" ? null : "all";
  const filter = (parameters, text) => h("a", { href: fleetLink({ ...parameters, state }) }, text);
  const facts = [
    agent_name && filter({ agent_name }, agent_name),
    model.name && filter({ model: model.name }, model.name),
    ...Object.entries(labels).map((pair) => filter({ label: pair.join("=") }, pair.join("="))),
    parent_agent_id && ["sub-agent of ", parent ? h("a", { href: sessionLink(parent) }, parent_agent_id) : parent_agent_id],
    session_id && session_id !== report.agent_id && `session ${session_id}`,
    `policy ${policy.name} (${policy.mode})`,
    `started ${moment(row.started_at)}`,
    [row.state === "ended" ? "ended " : `${row.state}, seen `, when(row.seen_at)],
  ];
  const cause = report.status !== "healthy" && report.limiting_signal;
  return h(
    "div.heading",
    h("div", h("a", { href: lastFleetLink() }, "← Fleet"), h("h1", report.agent_id)),
    h("p.facts", facts.filter(Boolean).map((fact) => h("span", fact))),
    h(
      "p.verdict",
      h("b", report.health_score.toFixed(1)),
      badge(report.status),
      cause && h("small", `limited by ${words(cause)}`),
      row.lowest_score < report.health_score && h("small", `lowest ${row.lowest_score.toFixed(1)}`),
    ),
  );
}

function advice({ recommendations, session, error }, { state }) {
  if (session) {
    const figures = [
      counted(session.llm_calls, "call"),
      `a peak of ${number(session.peak_tokens)} tokens`,
      counted(session.compactions, "compaction"),
      `and a lowest score of ${session.lowest_score}`,
    ];
    const outcome = session.outcome ? ` in ${session.outcome}` : "";
    return note(`This session ended${outcome}, with ${figures.join(", ")}.`);
  }
  const item = (advice) => {
    const details = [
      words(advice.signal),
      advice.estimated_quality_gain > 0 && `would add ${advice.estimated_quality_gain} to the score`,
      advice.estimated_saving_usd > 0 && `would save about ${dollars(advice.estimated_saving_usd)}`,
      advice.target_tokens != null && `aim for ${number(advice.target_tokens)} tokens`,
      advice.tool && `tool ${advice.tool}`,
    ];
    return h(
      "li",
      h("h3", badge(advice.priority), " ", sentence(advice.action)),
      h("p", advice.reason),
      h("small", details.filter(Boolean).join(" · ")),
      chunks("Chunks to drop", advice.evict, advice.chunks_left_out),
      chunks("Chunks it concerns", advice.chunk_ids, advice.chunks_left_out),
    );
  };
  return [
    state !== "live" && recommendations.length > 0 && note("This is what held at its last event."),
    error && h("p.failed", `The last call failed: ${error}`),
    recommendations.length ? h("ol.advice", recommendations.map(item)) : note("Nothing to do."),
  ];
}

function chunks(title, ids, leftOut) {
  if (!ids?.length) return null;
  const codes = (some) => some.map((id) => [h("code", id), " "]);
  const rest = ids.slice(CHUNKS_SHOWN);
  return h(
    "div.chunks",
    `${title}: `,
    codes(ids.slice(0, CHUNKS_SHOWN)),
    rest.length > 0 && h("details", h("summary", `${number(rest.length)} more`), codes(rest)),
    leftOut > 0 && h("small", `A trigger would name ${number(leftOut)} more.`),
  );
}

function contents({ context, model, window }) {
  const bars = (entries, whole) =>
    h(
      "dl",
      entries
        .filter(([, tokens]) => tokens > 0)
        .sort(([, a], [, b]) => b - a)
        .map(([name, tokens, tone]) => [h("dt", name), h("dd", meter(tokens / whole, tone), h("span", brief(tokens)))]),
    );
  const sum = (entries) => entries.reduce((total, [, tokens]) => total + tokens, 0);
  const kinds = Object.entries(context.tokens_by_kind).map(([kind, tokens]) => [sentence(kind), tokens, `kind ${kind}`]);
  const tools = Object.entries(window.tokens_by_tool);
  const limit = limitOf(model);
  const room = context.calls_until_full == null ? "" : ` Room for about ${counted(context.calls_until_full, "call")}.`;
  return card(
    "What fills the context",
    note(
      `The last call sent ${number(context.tokens)} of ${number(limit.tokens)} tokens`,
      ` (${percent(context.tokens / limit.tokens)}), and the next would send ${number(context.projected_tokens)}.${room}`,
      ` The limit is ${limit.source}.`,
      limit.isGuess && " It is a guess, since the model's window isn't known: send context_window, or add a [[model]].",
    ),
    bars([...kinds, ["Not itemized", context.tokens - sum(kinds)]], Math.max(context.tokens, sum(kinds))),
    !kinds.length && note("Not measured: send chunk or tool_call events"),
    sum(tools) > 0 && [h("h3", "Added lately, by tool"), bars(tools, sum(tools))],
  );
}

function cost({ cost }, row) {
  const figures = [
    ["This session", spend(row)],
    cost?.call_usd != null && ["The last call", dollars(cost.call_usd)],
    row.unpriced_calls > 0 && ["Calls with no price", number(row.unpriced_calls)],
    ["Cache misses", number(row.cache_misses)],
    row.cache_miss_usd > 0 && ["Lost to them", dollars(row.cache_miss_usd)],
  ];
  return card("Cost", h("dl", figures.filter(Boolean).map(([name, value]) => [h("dt", name), h("dd", value)])));
}
