// The fleet page: who is sick, what it costs, and what has been asked of them.

import { fleetLink } from "./address.js";
import { get } from "./api.js";
import { statusChart } from "./charts.js";
import { h } from "./dom.js";
import { suggest, unusedLabels, whom } from "./filters.js";
import { groupsCard } from "./groups.js";
import { agentTable, pager, triggerList } from "./lists.js";
import { STATUSES, card, choices, note, number, sentence } from "./parts.js";

const ROWS = 50;
const TRIGGERS = 8;
// Each order: its name in the API, as a choice, and in the list's title.
const ORDERS = [
  ["health_score", "Health", "worst first"],
  ["lowest_score", "Lowest", "by their lowest score"],
  ["cost_usd", "Cost", "costliest first"],
  ["seen_at", "Time", "latest first"],
];

/** Returns a function that fetches the page's data, and gives back a function that draws it. */
export function fleetPage(address) {
  const { status, state = "live", range = "1h", cursor } = address;
  // A run that is over has often recovered, or compacted, by its last report.
  const { sort = state === "live" ? "health_score" : "lowest_score" } = address;
  const who = whom(address);
  const link = (changes) => fleetLink({ ...address, cursor: null, ...changes });
  const loadGroups = groupsCard(address, { ...who, state });
  return async () => {
    const listing = get("agents", { ...who, state, status, sort, cursor, limit: ROWS });
    const [{ agents, next_cursor }, groups, fleet, { triggers }] = await Promise.all([
      listing,
      loadGroups(listing),
      get("fleet", { ...who, state, since: range }),
      get("triggers", { ...who, since: range, sort: "timestamp", limit: TRIGGERS }),
    ]);
    const hasSessions = STATUSES.some((name) => fleet.sessions[name] > 0);
    if (!hasSessions && !(await anyOf({}))) return welcome;
    suggest(agents);
    const overview = hasSessions ? groups : await nobody(address, who);
    const tile = (name) =>
      h(
        "a",
        { class: `tile ${name}`, href: link({ status: name === status ? null : name }), "aria-current": name === status && "true" },
        h("b", number(fleet.sessions[name])),
        sentence(name),
      );
    const list = () =>
      card(
        `${sentence(state)} sessions, ${ORDERS.find(([name]) => name === sort)?.[2] ?? sort}`,
        h("div.controls", choices("Order by", ORDERS, sort, (sort) => link({ sort }))),
        agents.length ? agentTable(agents) : note("None."),
        pager(cursor, next_cursor, (cursor) => link({ cursor })),
      );
    const bucket = fleet.bucket_seconds === 60 ? "minute" : "hour";
    return (widths) => [
      h("h1.unseen", "Fleet"),
      h("div", unusedLabels(address)),
      h("nav.tiles", { "aria-label": `${sentence(state)} sessions by status`, hidden: !hasSessions }, STATUSES.map(tile)),
      h("div.columns.even", overview(), card(`Worst status in each ${bucket}`, statusChart(fleet, widths.side))),
      h(
        "div.columns",
        list(),
        card("Recent triggers", triggers.length ? triggerList(triggers) : note("None in this time.")),
      ),
    ];
  };
}

const anyOf = async (who) => (await get("agents", { ...who, state: "all", limit: 1 })).agents.length > 0;

/** Says why there is nothing to count, since tiles of zeros would look like good health. */
async function nobody(address, who) {
  const [title, href, remedy] = (await anyOf(who))
    ? [`No ${address.state ?? "live"} session`, fleetLink({ ...address, state: "all", cursor: null }), "Show all sessions"]
    : ["No session matches these filters", fleetLink({ state: address.state, range: address.range }), "Clear the filters"];
  return () => card(title, h("a", { href }, remedy));
}

function welcome() {
  const base = new URL(".", location).href.replace(/\/$/, "");
  const event = { type: "llm_call", agent_id: "my-agent", model: "claude-sonnet-4", input_tokens: 150_000 };
  return card(
    "No agent has reported yet",
    h("p", "Send an event after each model call. This page shows it at once:"),
    h("pre", `curl ${base}/v1/events -d '${JSON.stringify(event)}'`),
    h("p", "Or send transcripts that you already have:"),
    h("pre", `rotwatch send ~/.claude/projects --url ${base}`),
    h("p", "Or stop this server, and watch a simulated fleet:"),
    h("pre", "rotwatch demo"),
    note("If http.ingest_token is set, add it to curl with -H 'Authorization: Bearer TOKEN'."),
  );
}
