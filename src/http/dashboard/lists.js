// Lists of sessions and of triggers. Each row has a `data-key`, by which it keeps its place under the pointer.

import { sessionLink } from "./address.js";
import { h } from "./dom.js";
import {
  badge, brief, dollars, duration, limitOf, meter, moment, sentence, spend, statusOf, when, words,
} from "./parts.js";

const shortened = (id) => id.replace(/\b([0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{8}([0-9a-f]{4})\b/gi, "$1…$3");
const idLink = (row, id) => h("a", { href: sessionLink(row), title: id }, shortened(id));

/** `columns` are pairs of a class and a heading, and each row has a `key` and a cell for each column. */
export const table = (name, columns, rows) =>
  h(
    "table",
    { class: name },
    h("thead", h("tr", columns.map(([kind, heading]) => h("th", { class: kind }, heading)))),
    h(
      "tbody.list",
      rows.map(({ key, cells }) =>
        h("tr", { "data-key": key }, cells.map((cell, at) => h("td", { class: columns[at][0] }, cell))),
      ),
    ),
  );

export const lowest = (score) => [h("span.narrow", "lowest "), h("b", { class: statusOf(score) }, score.toFixed(1))];

function byAgent(row) {
  const name = row.agent_id.includes(row.agent_name) ? null : row.agent_name;
  return [idLink(row, row.agent_id), h("small", [row.labels.team, row.labels.project, name, row.model].filter(Boolean).join(" · "))];
}

/** For a list of one agent's sessions, of which `shown` is on the page. */
export const bySession = (shown) => (row) => [
  idLink(row, row.session_id ?? "(no session id)"),
  row.session_id === shown && h("span.note", " (this one)"),
  h("small", `started ${moment(row.started_at)}`),
];

const COLUMNS = [
  ["who", "Agent"],
  ["score", "Health"],
  ["lowest", "Lowest"],
  ["size", "Context"],
  ["action", "Advice"],
  ["cost", "Cost"],
  ["seen", "Seen"],
];

/** Rows of /v1/agents. `name` fills each one's first cell. */
export function agentTable(agents, name = byAgent) {
  const cells = (row) => {
    const limit = limitOf(row);
    const length = duration((Date.parse(row.timestamp) - Date.parse(row.started_at)) / 1000);
    return [
      name(row),
      [h("b", row.health_score.toFixed(1)), badge(row.status)],
      lowest(row.lowest_score),
      [meter(row.tokens / limit.tokens), h("small", `${brief(row.tokens)} of ${brief(limit.tokens)}`, limit.isGuess && " (a guess)")],
      [
        row.action ? sentence(row.action) : h("span.note", "None"),
        row.status !== "healthy" && row.limiting_signal && h("small", words(row.limiting_signal)),
      ],
      [spend(row), row.cache_miss_usd > 0 && h("small", { title: "Lost to cache misses" }, `misses ${dollars(row.cache_miss_usd)}`)],
      [when(row.seen_at), h("small", `${row.outcome ?? row.state} · ${length}`)],
    ];
  };
  return table("agents", COLUMNS, agents.map((row) => ({ key: sessionLink(row), cells: cells(row) })));
}

/** Links to a list's first page and to its next. `linkTo` takes a cursor. */
export const pager = (cursor, next, linkTo) =>
  h(
    "p.spread.pager",
    h("span", cursor && h("a", { href: linkTo(null) }, "First page")),
    next && h("a", { href: linkTo(next) }, "Next page"),
  );

/** Rows of /v1/triggers. */
export const triggerList = (triggers) =>
  h(
    "ul.triggers.list",
    triggers.map((trigger) =>
      h(
        "li",
        { "data-key": `${trigger.recommendation_id} ${trigger.attempt}` },
        h("div.spread", h("span", badge(trigger.priority), " ", h("b", sentence(trigger.action))), when(trigger.timestamp)),
        idLink(trigger, trigger.agent_id),
        h("span.note", ` · ${words(trigger.signal)}`, trigger.mode === "observe" && " · observed only"),
        h("small", trigger.reason),
      ),
    ),
  );
