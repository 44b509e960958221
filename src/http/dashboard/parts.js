// Words, figures and small pieces that both pages use.

import { queryString } from "./api.js";
import { h } from "./dom.js";

export const STATUSES = ["critical", "degraded", "warning", "healthy"];

export const number = (value) => value.toLocaleString("en");
export const brief = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
export const percent = (share) => `${Math.round(share * 100)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const sentence = (name) => words(name).replace(/^./, (letter) => letter.toUpperCase());

export function ago(time) {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const [size, unit] = [[86_400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  const title = new Date(time).toLocaleString();
  return h("time", { datetime: time, title }, `${Math.floor(seconds / size)} ${unit} ago`);
}

export const fleetLink = (parameters) => `#/?${queryString(parameters)}`;
export const agentLink = (id, session) => `#/agent?${queryString({ id, session })}`;
export const sessionLink = (row) => agentLink(row.agent_id, row.session_id ?? "");

export const badge = (word) => h("span", { class: `badge ${word}` }, word);
export const card = (title, ...body) => h("section.card", { "aria-label": title }, h("h2", title), ...body);
export const note = (...text) => h("p.note", ...text);

export const meter = (share, tone = "plain") =>
  h(
    "svg.meter",
    { "aria-hidden": true },
    h("rect.track", { width: "100%", height: "100%" }),
    h("rect", { class: tone, width: percent(Math.min(1, share)), height: "100%" }),
  );

/** Rows of /v1/agents. `name` gives each one's link text. */
export function agentTable(agents, name = (agent) => agent.agent_id) {
  const row = (agent) => {
    const full = agent.tokens / agent.context_window;
    const kind = [agent.agent_name, agent.model, agent.closed && "ended"].filter(Boolean).join(" · ");
    return h(
      "tr",
      h("td.who", h("a", { href: sessionLink(agent) }, name(agent)), h("small", kind)),
      h("td.score", h("b", agent.health_score.toFixed(1)), badge(agent.status)),
      h("td.wide", meter(full), h("small", `${brief(agent.tokens)} of ${brief(agent.context_window)}`)),
      h(
        "td",
        agent.action ? sentence(agent.action) : h("span.note", "None"),
        agent.status !== "healthy" && agent.limiting_signal && h("small", words(agent.limiting_signal)),
      ),
      h("td.wide.note", ago(agent.recorded_at)),
    );
  };
  const head = h(
    "tr",
    h("th", "Agent"),
    h("th.score", "Health"),
    h("th.wide", "Context"),
    h("th", "Advice"),
    h("th.wide.seen", "Seen"),
  );
  return h("table.agents", h("thead", head), h("tbody", agents.map(row)));
}

/** Rows of /v1/triggers. */
export const triggerList = (triggers) =>
  h(
    "ul.triggers",
    triggers.map((trigger) =>
      h(
        "li",
        h("div.spread", h("span", badge(trigger.priority), " ", h("b", sentence(trigger.action))), ago(trigger.recorded_at)),
        h("a", { href: sessionLink(trigger) }, trigger.agent_id),
        h("span.note", ` · ${words(trigger.signal)}`, trigger.mode === "observe" && " · observed only"),
        h("small", trigger.reason),
      ),
    ),
  );
