// The fleet by team, project, model or kind of agent: where it is sick, and where the money goes.

import { fleetLink } from "./address.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { lowest, table } from "./lists.js";
import { STATUSES, card, choices, counted, dollars, note, number, spend } from "./parts.js";

const [FEW, MANY] = [5, 1000];
const GROUPINGS = [["label:team", "Team"], ["label:project", "Project"], ["model", "Model"], ["agent_name", "Name"]];
const RANKS = [["health_score", "Health"], ["cost_usd", "Cost"], ["cache_miss_usd", "Cache misses"]];

const keyOf = (by) => by.match(/^label:(.*)/s)?.[1];

/** The first label that the sessions have and that isn't a filter yet, so that a click leads one level down. */
function usualGrouping(address, agents) {
  const helps = (key) =>
    agents.some(({ labels }) => key in labels) && !address.label.some((pair) => pair.split("=")[0].trim() === key);
  const key = ["team", "project"].find(helps);
  return key ? `label:${key}` : address.model ? "agent_name" : "model";
}

/**
 * Returns a function that fetches the groups of the sessions that `which` selects, and gives back what draws them.
 * It takes the promise of a page of those sessions, and waits for it only until it has seen which labels they have.
 */
export function groupsCard(address, which) {
  const { rank = "health_score", all_groups } = address;
  let known = address.by;
  return async (listing) => {
    const agents = known ? [] : (await listing).agents;
    const by = known ?? usualGrouping(address, agents);
    if (agents.length) known = by;
    const page = await get("groups", { ...which, by, sort: rank, limit: all_groups ? MANY : FEW });
    return () => draw(address, { by, rank, all_groups }, page);
  };
}

function draw(address, { by, rank, all_groups }, { groups, more }) {
  const key = keyOf(by);
  const title = GROUPINGS.find(([value]) => value === by)?.[1] ?? key;
  const link = (changes) => fleetLink({ ...address, ...changes });
  const only = (name) => ({
    ...(key === undefined ? { [by]: name } : { label: [...new Set([...address.label, `${key}=${name}`])] }),
    by: null,
    cursor: null,
  });
  const row = (group) => ({
    key: group.name ?? "",
    cells: [
      [
        group.name === null ? h("span.note", "None") : h("a", { href: link(only(group.name)) }, group.name),
        h("small", counted(group.sessions, "session")),
      ],
      health(group),
      lowest(group.lowest_score),
      [spend(group), group.unpriced_calls > 0 && h("small", `${number(group.unpriced_calls)} unpriced`)],
      [group.cost_usd != null && dollars(group.cache_miss_usd), h("small", counted(group.cache_misses, "miss", "misses"))],
    ],
  });
  const columns = [["who", title], ["health", "Health"], ["lowest", "Lowest"], ["cost", "Cost"], ["misses", "Cache misses"]];
  return card(
    "Groups",
    h(
      "div.controls",
      choices("By", GROUPINGS, by, (by) => link({ by })),
      choices("Rank by", RANKS, rank, (rank) => link({ rank })),
    ),
    table("groups", columns, groups.map(row)),
    all_groups
      ? note(more && `These are the first ${number(MANY)}. `, h("a", { href: link({ all_groups: null }) }, "Show fewer"))
      : more && note(h("a", { href: link({ all_groups: 1 }) }, "Show all groups")),
  );
}

function health(group) {
  let before = 0;
  const part = (status) => {
    const [x, width] = [before, group[status]].map((count) => `${(100 * count) / group.sessions}%`);
    before += group[status];
    return h("rect", { class: status, x, width, height: "100%" });
  };
  const unwell = STATUSES.filter((status) => status !== "healthy" && group[status] > 0);
  return [
    h("svg.meter", { "aria-hidden": true }, STATUSES.map(part)),
    h("small", unwell.map((status) => `${number(group[status])} ${status}`).join(", ") || "all healthy"),
  ];
}
