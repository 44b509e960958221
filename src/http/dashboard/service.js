// The header's figures on rotwatch itself.

import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, number } from "./parts.js";

const figure = (text, worrying, title) => h("span", { class: worrying && "worrying", title }, text);

/** Nothing if they can't be had, since the page says why. */
export async function serviceFigures() {
  const stats = await get("stats").catch(() => null);
  if (!stats) return null;
  const { dead_letters = 0, rejected = 0 } = stats.counters;
  return [
    figure(`${counted(stats.reports_last_hour, "report")} in the last hour`),
    figure(`lag ${number(stats.lag)}`, false, "Records waiting to be scored or stored"),
    figure(counted(dead_letters, "dead letter"), dead_letters > 0, "Kafka records that couldn't be used"),
    figure(`${number(rejected)} rejected`, rejected > 0, "Events refused over HTTP"),
  ];
}
