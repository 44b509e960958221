// The fleet page: who is sick, and what has been asked of them.

import { get } from "./api.js";
import { statusChart } from "./charts.js";
import { h, show } from "./dom.js";
import { STATUSES, agentTable, card, fleetLink, note, number, sentence, triggerList } from "./parts.js";

const ROWS = 50;
const TRIGGERS = 8;

/** Returns a function that fetches the page's data, and gives back a function that draws it. */
export function fleetPage(address) {
  const { search, model, agent_name, label, status, state, range = "1h", cursor } = address;
  const who = { search, model, agent_name, label };
  return async () => {
    const [fleet, { agents, next_cursor }, { triggers }] = await Promise.all([
      get("fleet", { ...who, since: range }),
      get("agents", { ...who, status, state, cursor, limit: ROWS }),
      get("triggers", { ...who, since: range, limit: TRIGGERS }),
    ]);
    const isNew = !agents.length && !(await get("agents", { state: "all", limit: 1 })).agents.length;
    suggest(agents);
    return (widths) => {
      if (isNew) return welcome();
      const tile = (name) =>
        h(
          "a",
          {
            class: `tile ${name}`,
            href: fleetLink({ ...address, cursor: null, state: null, status: name === status ? null : name }),
            "aria-current": name === status && "true",
          },
          h("b", number(fleet.live[name])),
          sentence(name),
        );
      const bucket = fleet.bucket_seconds === 60 ? "minute" : "hour";
      const pages = h(
        "p.spread",
        cursor && h("a", { href: fleetLink({ ...address, cursor: null }) }, "Back to the worst"),
        next_cursor && h("a", { href: fleetLink({ ...address, cursor: next_cursor }) }, `Next ${ROWS}`),
      );
      return [
        h("h1.unseen", "Fleet"),
        h("nav.tiles", { "aria-label": "Live sessions by status" }, STATUSES.map(tile)),
        card(`Sessions by their worst status in each ${bucket}`, statusChart(fleet, widths.whole)),
        h(
          "div.columns",
          card(`${sentence(state ?? "live")} agents, worst first`, agents.length ? agentTable(agents) : nobody(address), pages),
          card("Recent triggers", triggers.length ? triggerList(triggers) : note("None in this time.")),
        ),
      ];
    };
  };
}

const nobody = ({ state, range }) =>
  note(
    state ? "No agent matches. " : "No agent that matches has reported in the last 15 minutes and is still running. ",
    h("a", { href: fleetLink({ state: "all", range }) }, "Show all agents"),
  );

const seen = { models: new Set(), names: new Set(), labels: new Set() };

/** The filters offer every value that has been on the page. */
function suggest(agents) {
  for (const { model, agent_name, labels } of agents) {
    seen.models.add(model);
    seen.names.add(agent_name);
    Object.entries(labels).forEach((pair) => seen.labels.add(pair.join("=")));
  }
  for (const [id, values] of Object.entries(seen)) {
    const options = [...values].filter(Boolean).slice(0, 200).sort();
    show(document.getElementById(id), options.map((value) => h("option", { value })));
  }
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
