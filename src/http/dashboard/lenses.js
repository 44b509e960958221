// A report's three lenses. What couldn't be measured says which events would measure it.

import { h } from "./dom.js";
import { card, meter, note, percent, sentence, statusOf } from "./parts.js";

const RELEVANCE = "chunks with a relevance, or with text after a prompt";

// Each measure: its key, its name, and what to send.
const QUALITY = [
  ["density", "Density", RELEVANCE],
  ["contamination_score", "Free of other tasks", "prompts and results with their text, or chunks with a task_id"],
  ["freshness", "Freshness", "tool calls that read files, or chunks with a modified_at"],
  ["coverage", "Context accounted for", "an llm_call, and chunk or tool_call events"],
];
const PATTERNS = [
  ["lost_in_middle", "Lost in the middle", "chunks with an importance of 0.7 or more"],
  ["poisoning", "Poisoning", "chunks, and chunk_flagged for a wrong one"],
  ["distraction", "Distraction", RELEVANCE],
  ["confusion", "Confusion", "prompts and results with their text, or chunks with a task_id"],
  ["clash", "Clash", "chunks with a source and a version"],
  ["loop", "Loop", "tool_call events with arguments and results"],
];

const tone = (good) => statusOf(good * 100);

function measures(values, list, toneOf) {
  const row = ([key, name, needs]) => {
    const value = values[key];
    const shown =
      value == null
        ? h("dd.missing", `Not measured: send ${needs}`)
        : h("dd", meter(value, toneOf(value)), h("span", percent(value)));
    return [h("dt", name), shown];
  };
  return h("dl", list.map(row));
}

function highestRisk(patterns) {
  const [key, name] = PATTERNS.reduce((worst, next) => ((patterns[next[0]] ?? 0) > (patterns[worst[0]] ?? 0) ? next : worst));
  return patterns[key] >= 0.005 ? `Highest risk: ${name.toLowerCase()}, ${percent(patterns[key])}.` : "No risk found.";
}

export function lenses({ capacity, quality, patterns }) {
  const { score, ...levels } = capacity;
  const outOf100 = (share) => (share == null ? "Not measured." : `${Math.round(share * 100)} of 100.`);
  const level = ([key, word]) => [h("dt", sentence(key)), h("dd", word)];
  return h(
    "div.lenses",
    card("Capacity", note(`${score} of 100. From size and fatigue.`), h("dl", Object.entries(levels).map(level))),
    card(
      "Quality",
      note(outOf100(quality.score), " Higher is better.", quality.insufficient_context && " The context is too small to judge."),
      measures(quality, QUALITY, tone),
    ),
    card(
      "Patterns",
      note(highestRisk(patterns)),
      measures(patterns, PATTERNS, (risk) => tone(1 - risk)),
      h("small", `The report's patterns score counts only size and poisoning: ${outOf100(patterns.score)}`),
    ),
  );
}
