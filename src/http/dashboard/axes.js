// A chart's scales and axes, drawn at the size it is shown, so that its text stays readable on a phone.

import { h } from "./dom.js";
import { brief } from "./parts.js";

const MARGIN = { left: 44, right: 10, top: 16, bottom: 22 };
const PIXELS_PER_TIME = 170;
/** No step in time is drawn longer than this many usual steps. */
const LONGEST_STEP = 10;

/** Round values from 0 up to at least `most`. */
export function roundTicks(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most / 4, 1)));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => power * factor * 4 >= most && Number.isInteger(power * factor));
  return Array.from({ length: Math.ceil(Math.max(most, 1) / step) + 1 }, (_, at) => at * step);
}

/** How far across each of the rising `times` is, from 0 to 1. Pauses are cut short, so that the work fills the chart. */
function spread(times) {
  const steps = times.map((time, at) => time - (times[at - 1] ?? time));
  const sorted = steps.filter((step) => step > 0).sort((a, b) => a - b);
  const longest = LONGEST_STEP * (sorted[(sorted.length - 1) >> 1] ?? 0);
  let total = 0;
  const places = steps.map((step) => (total += Math.min(step, longest)));
  return {
    shares: places.map((place, at) => (total ? place / total : (at + 0.5) / times.length)),
    cuts: steps.map((step) => (step > longest ? step : 0)),
  };
}

/**
 * Axes for `times`, and for values from 0 to the last of `ticks`.
 * `xs` has each time's position, and `cuts` the length of the pause before it, if that was cut short.
 */
export function frame({ width, height, times, ticks }) {
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const { shares, cuts } = spread(times);
  const xs = shares.map((share) => left + share * (right - left));
  const y = (value) => bottom - (value / ticks.at(-1)) * (bottom - top);
  const grid = ticks.map((value) => [
    h("line.grid", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    h("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, brief(value)),
  ]);
  const labels = timeLabels(times, xs, height - 5);
  const draw = (label, ...marks) =>
    h("svg.chart", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": label }, h("g", { "aria-hidden": true }, grid, labels), marks);
  return { xs, y, cuts, draw, left, right, top, bottom };
}

/** Each label stands at a time that is on the chart, since the scale between them is uneven. */
function timeLabels(times, xs, y) {
  const span = times.at(-1) - times[0];
  const { format } = new Intl.DateTimeFormat([], {
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
    ...(span < 600_000 && { second: "2-digit" }),
    ...(Date.now() - times[0] > 43_200_000 && { month: "short", day: "numeric" }),
  });
  const label = (at, anchor) => h("text", { x: xs[at], y, "text-anchor": anchor }, format(times[at]));
  if (span === 0) return label(0, "middle");
  let last = xs[0];
  const between = xs.flatMap((x, at) => {
    if (Math.min(x - last, xs.at(-1) - x) < PIXELS_PER_TIME) return [];
    last = x;
    return label(at, "middle");
  });
  return [label(0, "start"), between, label(xs.length - 1, "end")];
}
