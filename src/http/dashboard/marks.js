// The parts of a chart that have something to say, and the tip that says it on a point, a tap or the focus.

import { h } from "./dom.js";

const GAP = 8;
const ARROWS = { ArrowLeft: -1, ArrowRight: 1 };
const tip = document.getElementById("tip");

/** `box` is the area that answers to the pointer. A mark that isn't a `stop` for Tab is reached by the arrows. */
export const mark = ({ text, box, stop }, ...shapes) =>
  h("g.mark", { tabindex: stop ? 0 : -1, role: "img", "aria-label": text }, shapes, h("rect.target", box));

const hide = () => (tip.hidden = true);

function explain({ target }) {
  const chosen = target.closest(".mark") ?? document.activeElement.closest(".mark");
  tip.hidden = !chosen;
  if (!chosen) return;
  tip.textContent = chosen.getAttribute("aria-label");
  const { left, width } = chosen.getBoundingClientRect();
  const room = document.documentElement.clientWidth - tip.offsetWidth - GAP;
  tip.style.left = `${Math.max(GAP, Math.min(left + (width - tip.offsetWidth) / 2, room))}px`;
  // Beside the chart, so that it hides none of it, and above it where a hand would cover what is below.
  const { top, bottom } = chosen.closest("svg").getBoundingClientRect();
  tip.style.top = `${scrollY + (top >= tip.offsetHeight ? top - tip.offsetHeight : bottom)}px`;
}

addEventListener("pointerover", explain);
addEventListener("focusin", explain);
addEventListener("focusout", hide);
addEventListener("hashchange", hide);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") hide();
  if (!(event.key in ARROWS && event.target.matches(".mark"))) return;
  event.preventDefault();
  const marks = [...event.target.parentElement.children];
  marks[marks.indexOf(event.target) + ARROWS[event.key]]?.focus();
});
