// Charts, as SVG drawn at the size it is shown, so that its text stays readable on a phone.

import { h } from "./dom.js";
import { STATUSES, brief, number, sentence } from "./parts.js";

const MARGIN = { left: 44, right: 10, top: 16, bottom: 22 };

/** Scales and axes, for times from `start` to `end` and values from 0 to `top`. */
function frame({ width, height, start, end, top, ticks }) {
  const [across, span] = [width - MARGIN.left - MARGIN.right, Math.max(end - start, 1)];
  const x = (time) => MARGIN.left + (end > start ? (time - start) / span : 0.5) * across;
  const y = (value) => height - MARGIN.bottom - (value / top) * (height - MARGIN.top - MARGIN.bottom);
  const format = {
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
    ...(span < 600_000 && { second: "2-digit" }),
    ...(span > 43_200_000 && { month: "short", day: "numeric" }),
  };
  const steps = end > start ? Math.max(1, Math.floor(across / 170)) : 0;
  const times = Array.from({ length: steps + 1 }, (_, step) => {
    const time = start + (steps && (span * step) / steps);
    const anchor = steps && step === 0 ? "start" : steps && step === steps ? "end" : "middle";
    return h("text", { x: x(time), y: height - 5, "text-anchor": anchor }, new Date(time).toLocaleString([], format));
  });
  const level = (value, name) =>
    h("line", { class: name, x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) });
  const grid = ticks.map((value) => [
    level(value, "grid"),
    h("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, brief(value)),
  ]);
  const draw = (label, ...marks) =>
    h("svg.chart", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, grid, times, marks);
  return { x, y, draw };
}

/** Round values from 0 up to at least `most`. */
function roundTicks(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most / 4, 1)));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor * 4 >= most);
  return Array.from({ length: Math.ceil(Math.max(most, 1) / step) + 1 }, (_, at) => at * step);
}

const legend = (...entries) =>
  h("p.legend", entries.map(([mark, text]) => h("span", h("i", { class: mark }), text)));

export function statusChart({ timeline, bucket_seconds }, width) {
  const total = (bucket) => STATUSES.reduce((sum, status) => sum + bucket[status], 0);
  const ticks = roundTicks(Math.max(...timeline.map(total)));
  const [step, start] = [bucket_seconds * 1000, Date.parse(timeline[0].start)];
  const end = start + timeline.length * step;
  const { x, y, draw } = frame({ width, height: 140, start, end, top: ticks.at(-1), ticks });
  const bar = (bucket) => {
    const [time, counts] = [Date.parse(bucket.start), STATUSES.map((status) => `${number(bucket[status])} ${status}`)];
    let below = 0;
    const part = (status) => {
      const height = y(0) - y(bucket[status]);
      below += bucket[status];
      return h("rect", { class: status, x: x(time), y: y(below), width: (x(time + step) - x(time)) * 0.85, height });
    };
    return h("g", h("title", `${new Date(time).toLocaleString()}: ${counts.join(", ")}`), STATUSES.map(part));
  };
  return draw("Sessions by status over time", timeline.filter(total).map(bar));
}

const timeOf = (report) => Date.parse(report.timestamp);
const spanOf = (reports) => ({ start: timeOf(reports[0]), end: timeOf(reports.at(-1)) });
const trace = (name, reports, x, y) =>
  h("path", { class: name, d: `M${reports.map((report) => `${x(timeOf(report))},${y(report)}`).join("L")}` });

/** `reports` are the oldest first. */
export function scoreChart(reports, width) {
  const { x, y, draw } = frame({ width, height: 170, ...spanOf(reports), top: 100, ticks: [0, 40, 60, 80, 100] });
  const dot = (report) =>
    h(
      "circle",
      { class: report.status, cx: x(timeOf(report)), cy: y(report.health_score), r: reports.length > 150 ? 2 : 3 },
      h("title", `${new Date(report.timestamp).toLocaleString()}: ${report.health_score}, ${report.status}`),
    );
  const line = trace("series faint", reports, x, (report) => y(report.health_score));
  return draw(`Score over time, now ${reports.at(-1).health_score}`, line, reports.map(dot));
}

export function tokenChart(reports, width) {
  const ticks = roundTicks(Math.max(...reports.flatMap(({ model, context }) => [model.context_window, context.tokens])));
  const { start, end } = spanOf(reports);
  const { x, y, draw } = frame({ width, height: 230, start, end, top: ticks.at(-1), ticks });
  const { model, context } = reports.at(-1);
  const limit = (key) =>
    end > start
      ? trace(`limit ${key}`, reports, x, (report) => y(report.model[key]))
      : h("path", { class: `limit ${key}`, d: `M${MARGIN.left},${y(model[key])}H${width - MARGIN.right}` });
  const marks = (report) => {
    const [left, top] = [x(timeOf(report)), y(report.context.tokens)];
    const triggers = report.recommendations.filter((advice) => advice.trigger);
    const told = triggers.map((advice) => `${sentence(advice.action)}: ${advice.reason}`).join("\n");
    return [
      report.compaction &&
        h(
          "path.compaction",
          { d: `M${left},${MARGIN.top}V${y(0)}` },
          h("title", `Compacted: ${number(report.compaction.tokens_freed)} tokens freed`),
        ),
      triggers.length > 0 && h("path.trigger", { d: `M${left},${top - 3}l-6,-10h12z` }, h("title", told)),
    ];
  };
  return [
    draw(
      `Tokens over time, now ${number(context.tokens)} of ${number(model.context_window)}`,
      ["onset", "danger_zone", "context_window"].map(limit),
      trace("series", reports, x, (report) => y(report.context.tokens)),
      h("circle.plain", { cx: x(end), cy: y(context.tokens), r: 3 }),
      reports.map(marks),
    ),
    legend(
      ["onset", `Onset ${brief(model.onset)}`],
      ["danger_zone", `Danger zone ${brief(model.danger_zone)}`],
      ["context_window", `Window ${brief(model.context_window)} (${model.window_source})`],
      ["trigger", "Trigger"],
      ["compaction", "Compaction"],
    ),
  ];
}
