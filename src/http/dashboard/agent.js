// One agent's page: why it is sick, and what to do.

import { get } from "./api.js";
import { scoreChart, tokenChart } from "./charts.js";
import { h } from "./dom.js";
import { lenses } from "./lenses.js";
import {
  agentLink, agentTable, ago, badge, brief, card, counted, fleetLink, meter, note, number, percent, sentence,
  triggerList, words,
} from "./parts.js";

const REPORTS = 500;
const RELATIVES = 20;
const CHUNKS_SHOWN = 24;

/** As `fleetPage`. With no `session`, it follows the agent's latest. */
export function agentPage({ id = "", session, reports: wanted }) {
  const most = Number(wanted) || REPORTS;
  let known = [];
  return async () => {
    // In the query, an id may be any text at all.
    const report = await get("agents/-", { agent_id: id, session_id: session });
    const which = { agent_id: id, session_id: report.session_id ?? "" };
    if (known[0]?.session_id !== report.session_id) known = [];
    const [reports, { triggers }, children, sessions] = await Promise.all([
      catchUp(known, which, most),
      get("triggers", { ...which, limit: 5 }),
      get("agents", { parent_agent_id: id, state: "all", limit: RELATIVES }),
      get("agents", { agent_id: id, state: "all", limit: RELATIVES }),
    ]);
    known = reports.length ? reports : [report];
    const earlier = `${agentLink(id, session)}&reports=${most * 4}`;
    const relatives = (title, { agents, next_cursor }, name) =>
      card(title, agentTable(agents, name), next_cursor && note(`These are the worst ${RELATIVES}.`));
    return (widths) => [
      heading(report),
      h(
        "div.columns",
        h(
          "div",
          card("Advice", advice(report)),
          card(
            "Score",
            scoreChart(known, widths.column),
            known.length >= most && note(`The last ${number(most)} reports. `, h("a", { href: earlier }, "Show more")),
          ),
          card("Tokens", tokenChart(known, widths.column)),
        ),
        h("div", contents(report), triggers.length > 0 && card("Recent triggers", triggerList(triggers))),
      ),
      lenses(report),
      children.agents.length > 0 && relatives("Sub-agents", children),
      sessions.agents.length > 1 && relatives("Sessions", sessions, (row) => row.session_id ?? "(no session id)"),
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

function heading(report) {
  const { agent_name, parent_agent_id, session_id, labels, model, policy, session } = report;
  const filter = (parameters, text) => h("a", { href: fleetLink(parameters) }, text);
  const facts = [
    agent_name && filter({ agent_name }, agent_name),
    model.name && filter({ model: model.name }, model.name),
    ...Object.entries(labels).map((pair) => filter({ label: pair.join("=") }, pair.join("="))),
    parent_agent_id && ["sub-agent of ", h("a", { href: agentLink(parent_agent_id) }, parent_agent_id)],
    session_id && `session ${session_id}`,
    `policy ${policy.name} (${policy.mode})`,
    [session ? "ended " : "last event ", ago(report.timestamp)],
  ];
  const cause = report.status !== "healthy" && report.limiting_signal;
  return h(
    "div.heading",
    h("div", h("a", { href: "#/" }, "← Fleet"), h("h1", report.agent_id), h("p.facts", facts.filter(Boolean).map((fact) => h("span", fact)))),
    h("p.verdict", h("b", report.health_score.toFixed(1)), badge(report.status), cause && h("small", `limited by ${words(cause)}`)),
  );
}

function advice({ recommendations, session, error }) {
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
        .map(([name, tokens]) => [h("dt", name), h("dd", meter(tokens / whole), h("span", brief(tokens)))]),
    );
  const sum = (entries) => entries.reduce((total, [, tokens]) => total + tokens, 0);
  const kinds = Object.entries(context.tokens_by_kind).map(([kind, tokens]) => [sentence(kind), tokens]);
  const tools = Object.entries(window.tokens_by_tool);
  const room = context.calls_until_full == null ? "" : ` Room for about ${counted(context.calls_until_full, "call")}.`;
  return card(
    "What fills the context",
    note(
      `The last call sent ${number(context.tokens)} of ${number(model.context_window)} tokens`,
      ` (${percent(context.utilization)}), and the next would send ${number(context.projected_tokens)}.${room}`,
    ),
    bars([...kinds, ["Not itemized", context.tokens - sum(kinds)]], Math.max(context.tokens, sum(kinds))),
    !kinds.length && note("Not measured: send chunk or tool_call events"),
    sum(tools) > 0 && [h("h3", "Added lately, by tool"), bars(tools, sum(tools))],
  );
}
