// The fleet's filters: the form, what it suggests, and what it asks of the API.

import { fleetLink, readAddress } from "./address.js";
import { h, show } from "./dom.js";

const TYPING_MS = 250;
const SUGGESTIONS = 200;

const form = document.getElementById("filters");
const seen = { models: new Set(), names: new Set(), labels: new Set() };
const labelFields = () => [...form.querySelectorAll("[name=label]")];
const isPair = (label) => label.includes("=");
let typing;

/** Shows `address` in the form. */
export function fillFilters(address) {
  clearTimeout(typing);
  labelFields().slice(1).forEach((field) => field.parentElement.remove());
  address.label.forEach(addLabelField);
  for (const field of form.elements) field.value = address[field.name] ?? "";
  labelFields().forEach((field, at) => (field.value = address.label[at] ?? ""));
}

function addLabelField() {
  const field = h("input", { name: "label", list: "labels", placeholder: "key=value" });
  labelFields().at(-1).parentElement.after(h("label", "And label ", field));
}

/** Keeps the address up with the form, and calls `changed` at each pause in the typing. */
export function watchFilters(changed) {
  form.addEventListener("input", ({ target: { name, value } }) => {
    if (labelFields().every((field) => isPair(field.value))) addLabelField();
    const label = labelFields().map((field) => field.value).filter((text) => text.trim());
    const address = { ...readAddress().address, [name]: value || null, label, cursor: null };
    history.replaceState(null, "", fleetLink(address));
    clearTimeout(typing);
    typing = setTimeout(changed, TYPING_MS);
  });
  addEventListener("keydown", (event) => {
    if (event.key === "/" && !form.hidden && !event.target.matches("input")) {
      event.preventDefault();
      form.search.focus();
    }
  });
}

/** The API's parameters for whom `address` is about. */
export function whom({ search, model, agent_name, label }) {
  const trimmed = (text) => text?.trim() || null;
  return { search: trimmed(search), model: trimmed(model), agent_name: trimmed(agent_name), label: label.filter(isPair) };
}

/** A notice for each label that `whom` has to leave out. */
export const unusedLabels = (address) =>
  address.label.filter((label) => !isPair(label)).map((label) => {
    const meant = [...seen.labels].find((pair) => pair.endsWith(`=${label.trim()}`) || pair.startsWith(`${label.trim()}=`));
    const mended = fleetLink({ ...address, label: address.label.map((other) => (other === label ? meant : other)) });
    return h(
      "p.notice",
      { role: "status" },
      `The label “${label}” isn't applied. Write it as key=value`,
      meant && [", such as ", h("a", { href: mended }, meant)],
      ".",
    );
  });

/** The filters offer the values that have been on the page. */
export function suggest(agents) {
  for (const { model, agent_name, labels } of agents) {
    seen.models.add(model);
    seen.names.add(agent_name);
    Object.entries(labels).forEach((pair) => seen.labels.add(pair.join("=")));
  }
  for (const [id, values] of Object.entries(seen)) {
    const options = [...values].filter(Boolean).slice(0, SUGGESTIONS).sort();
    show(document.getElementById(id), options.map((value) => h("option", { value })));
  }
}
