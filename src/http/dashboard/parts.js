// Words, figures and small pieces that both pages use.

import { h } from "./dom.js";

export const STATUSES = ["critical", "degraded", "warning", "healthy"];
export const statusOf = (score) => STATUSES[[40, 60, 80].filter((bound) => score > bound).length];

export const number = new Intl.NumberFormat("en").format;
export const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;
export const words = (name) => name.replaceAll("_", " ");
export const sentence = (name) => words(name).replace(/^./, (letter) => letter.toUpperCase());

const currency = new Intl.NumberFormat("en", { style: "currency", currency: "USD" }).format;
export const dollars = (usd) => (usd > 0 && usd < 0.005 ? "<$0.01" : currency(usd));

/** Of a session or a group. A call with no price is never taken to be free. */
export const spend = ({ cost_usd, unpriced_calls }) =>
  cost_usd == null ? "unknown" : `${unpriced_calls > 0 ? "over " : ""}${currency(cost_usd)}`;

const dateFormat = (options) => new Intl.DateTimeFormat([], { hourCycle: "h23", ...options });
const MOMENT = dateFormat({ dateStyle: "medium", timeStyle: "medium" });
const THIS_YEAR = dateFormat({ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
const OTHER_YEAR = dateFormat({ dateStyle: "medium", timeStyle: "short" });
export const moment = (time) => MOMENT.format(new Date(time));

export function duration(seconds) {
  const [size, unit] = [[86_400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(Math.max(0, seconds) / size)} ${unit}`;
}

/** An age within the last day, and a date before that. */
export function when(time) {
  const [then, now] = [new Date(time), new Date()];
  const seconds = (now - then) / 1000;
  const dates = then.getFullYear() === now.getFullYear() ? THIS_YEAR : OTHER_YEAR;
  const text = seconds < 86_400 ? `${duration(seconds)} ago` : dates.format(then);
  return h("time", { datetime: time, title: moment(time) }, text);
}

const LIMIT_SOURCES = {
  reserved_output: "the window less the output that it reserves",
  harness: "where its harness compacts",
  compaction: "where it has compacted",
  refusal: "where it was refused",
  truncation: "where its prompt was cut",
};
const SEEN_LIMITS = ["compaction", "refusal", "truncation"];

/** The size that an agent really meets, from a report's `model` or a session's row. It follows `LimitSource`. */
export function limitOf({ context_window, window_source, limit_tokens, limit_source }) {
  const isGuess = window_source === "assumed" && !SEEN_LIMITS.includes(limit_source);
  const source = limit_source ? (LIMIT_SOURCES[limit_source] ?? words(limit_source)) : "the model's window";
  return { tokens: limit_tokens ?? context_window, isGuess, source };
}

export const badge = (word) => h("span", { class: `badge ${word}` }, word);
export const card = (title, ...body) => h("section.card", { "aria-label": title }, h("h2", title), ...body);
export const note = (...text) => h("p.note", ...text);

/** Links of which one is in force. `options` are pairs of a value and its name. */
export const choices = (title, options, chosen, linkTo) =>
  h(
    "nav.choices",
    { "aria-label": title },
    h("span", title),
    options.map(([value, name]) => h("a", { href: linkTo(value), "aria-current": value === chosen && "true" }, name)),
  );

export const meter = (share, tone = "plain") =>
  h(
    "svg.meter",
    { "aria-hidden": true },
    h("rect.track", { width: "100%", height: "100%" }),
    h("rect", { class: tone, width: percent(Math.min(1, share)), height: "100%" }),
  );
