// The fleet's timeline, and a session's score and size.

import { frame, roundTicks } from "./axes.js";
import { h } from "./dom.js";
import { mark } from "./marks.js";
import { STATUSES, brief, duration, limitOf, moment, note, number, sentence, words } from "./parts.js";

/** A shorter pause may be cut short too, but isn't worth a mark. */
const MARKED_PAUSE_MS = 15 * 60_000;
/** The token chart reaches the limit once the context has come within this factor of it. */
const HEADROOM = 2.5;
/** From the bottom of the stack. A kind from a later release goes on top. */
const KINDS = ["system", "tools", "summary", "task", "message", "document", "tool_result", "reply", "reasoning", "other"];

const legend = (...entries) =>
  h("p.legend", entries.filter(Boolean).map(([mark, text]) => h("span", h("i", { class: mark }), text)));
const points = (xs, y, values) => values.map((value, at) => `${xs[at].toFixed(1)},${y(value).toFixed(1)}`);
const line = (name, { xs, y }, values) => h("path", { class: name, d: `M${points(xs, y, values).join("L")}` });
const timesOf = (reports) => reports.map((report) => Date.parse(report.timestamp));

export function statusChart({ timeline, bucket_seconds }, width) {
  const total = (bucket) => STATUSES.reduce((sum, status) => sum + bucket[status], 0);
  const latest = timeline.findLast(total);
  if (!latest) return note("No session was active in this time.");
  const starts = timeline.map((bucket) => Date.parse(bucket.start));
  const times = [...starts, starts.at(-1) + bucket_seconds * 1000];
  const { xs, y, draw, top, bottom } = frame({ width, height: 190, times, ticks: roundTicks(Math.max(...timeline.map(total))) });
  const bar = (bucket, at) => {
    const box = { x: xs[at], y: top, width: xs[at + 1] - xs[at], height: bottom - top };
    const counts = STATUSES.map((status) => `${number(bucket[status])} ${status}`);
    let below = 0;
    const part = (status) => {
      below += bucket[status];
      return h("rect", { class: status, x: box.x, y: y(below), width: box.width * 0.85, height: bottom - y(bucket[status]) });
    };
    const text = `${moment(bucket.start)}\n${counts.join(", ")}`;
    return total(bucket) > 0 && mark({ text, box, stop: bucket === latest }, STATUSES.map(part));
  };
  return draw("Sessions by status over time", h("g", timeline.map(bar)));
}

/** A mark for each report, as tall as the chart, which says what `describe` does of it. */
function columns({ xs, cuts, left, right, top, bottom }, reports, describe) {
  const edge = (at, outermost) => (at > 0 && at < xs.length ? (xs[at - 1] + xs[at]) / 2 : outermost);
  const column = (report, at) => {
    const box = { x: edge(at, left), y: top, width: edge(at + 1, right) - edge(at, left), height: bottom - top };
    const pause = cuts[at] >= MARKED_PAUSE_MS ? `, after a pause of ${duration(cuts[at] / 1000)}` : "";
    return mark({ text: `${moment(report.timestamp)}${pause}\n${describe(report)}`, box, stop: at === xs.length - 1 });
  };
  return h("g", reports.map(column));
}

const pauses = ({ xs, cuts, top, bottom }) =>
  cuts.flatMap((cut, at) => (cut >= MARKED_PAUSE_MS ? h("path.pause", { d: `M${(xs[at - 1] + xs[at]) / 2},${top}V${bottom}` }) : []));

/** `reports` are the oldest first. */
export function scoreChart(reports, width) {
  const axes = frame({ width, height: 170, times: timesOf(reports), ticks: [0, 40, 60, 80, 100] });
  const dot = (report, at) =>
    h("circle", { class: report.status, cx: axes.xs[at], cy: axes.y(report.health_score), r: reports.length > 150 ? 2 : 3 });
  const describe = ({ health_score, status, limiting_signal }) =>
    `${health_score}, ${status}${limiting_signal ? `, limited by ${words(limiting_signal)}` : ""}`;
  return axes.draw(
    `Score over time, now ${reports.at(-1).health_score}`,
    h("g", pauses(axes)),
    line("series faint", axes, reports.map((report) => report.health_score)),
    h("g", reports.map(dot)),
    columns(axes, reports, describe),
  );
}

export function tokenChart(reports, width) {
  const { model, context } = reports.at(-1);
  const limit = limitOf(model);
  const peak = Math.max(...reports.map(({ context }) => Math.max(context.tokens, context.projected_tokens)));
  const ticks = roundTicks(peak * HEADROOM >= limit.tokens ? Math.max(peak, limit.tokens) : peak);
  const axes = frame({ width, height: 250, times: timesOf(reports), ticks });
  const level = (name, valueOf) => {
    const heights = reports.map((report) => axes.y(valueOf(report.model)));
    const steps = heights.map((height, at) => `H${axes.xs[at]}V${height}`).join("");
    const isInView = valueOf(model) <= ticks.at(-1);
    return h("path", { class: `limit ${name}`, d: isInView && `M${axes.left},${heights[0]}${steps}H${axes.right}` });
  };
  const kinds = kindsIn(reports);
  const paused = pauses(axes);
  const limitText = model.limit_source
    ? `Limit ${brief(limit.tokens)} (${limit.isGuess ? "a guess" : limit.source}), in a window of ${brief(model.context_window)}`
    : `Window ${brief(limit.tokens)} (${limit.isGuess ? "a guess" : model.window_source})`;
  return [
    axes.draw(
      `Tokens over time, now ${number(context.tokens)} of ${number(limit.tokens)}`,
      h("g", paused),
      h("g", stack(axes, reports, kinds)),
      level("onset", (model) => model.onset),
      level("danger_zone", (model) => model.danger_zone),
      level("reach", (model) => limitOf(model).tokens),
      line("series", axes, reports.map((report) => report.context.tokens)),
      h("circle.plain", { cx: axes.xs.at(-1), cy: axes.y(context.tokens), r: 3 }),
      columns(axes, reports, describeSize),
      h("g", reports.map((report, at) => happenings(axes, report, axes.xs[at]))),
    ),
    legend(...kinds.map((kind) => [`swatch kind ${kind}`, sentence(kind)])),
    legend(
      ["onset", `Onset ${brief(model.onset)}`],
      ["danger_zone", `Danger zone ${brief(model.danger_zone)}`],
      ["reach", limitText],
      ["trigger", "Trigger"],
      ["compaction", "Compaction"],
      paused.length > 0 && ["pause", "Pause, cut short"],
    ),
  ];
}

function kindsIn(reports) {
  const found = new Set(reports.flatMap(({ context }) => Object.keys(context.tokens_by_kind)));
  return [...new Set([...KINDS, ...found])].filter((kind) => found.has(kind));
}

function stack({ xs, y }, reports, kinds) {
  let below = reports.map(() => 0);
  return kinds.map((kind) => {
    const floor = points(xs, y, below).reverse();
    below = below.map((tokens, at) => tokens + (reports[at].context.tokens_by_kind[kind] ?? 0));
    return h("path", { class: `kind ${kind}`, d: `M${[...points(xs, y, below), ...floor].join("L")}Z` });
  });
}

function describeSize({ context, cost }) {
  const largest = Object.entries(context.tokens_by_kind).sort(([, a], [, b]) => b - a).slice(0, 3);
  const lines = [
    `${number(context.tokens)} tokens sent`,
    largest.map(([kind, tokens]) => `${words(kind)} ${brief(tokens)}`).join(", "),
    cost?.cache_miss && `Cache miss: ${words(cost.cache_miss)}`,
  ];
  return lines.filter(Boolean).join("\n");
}

/** The marks of a report's compaction and triggers. */
function happenings({ y, top, bottom }, { timestamp, context, compaction, recommendations }, x) {
  const level = y(context.tokens);
  const triggers = recommendations.filter((advice) => advice.trigger);
  const told = triggers.map((advice) => `${sentence(advice.action)}: ${advice.reason}`);
  const noted = (lines, box, shape) => mark({ text: [moment(timestamp), ...lines].join("\n"), box, stop: true }, shape);
  return [
    compaction &&
      noted(
        [`Compacted${compaction.mid_task ? " in mid-task" : ""}: ${number(compaction.tokens_freed)} tokens freed`],
        { x: x - 8, y: top, width: 16, height: bottom - top },
        h("path.compaction", { d: `M${x},${top}V${bottom}` }),
      ),
    triggers.length > 0 &&
      noted(told, { x: x - 12, y: level - 20, width: 24, height: 24 }, h("path.trigger", { d: `M${x},${level - 3}l-6,-10h12z` })),
  ];
}
