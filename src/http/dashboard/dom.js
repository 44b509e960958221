// Builds and updates the page. Text only ever becomes text nodes and attribute values, never markup.

const SVG = new Set(["svg", "g", "path", "line", "rect", "circle", "text"]);

/** An element. `name` may carry classes, as in "p.note". Absent children and attributes are skipped. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const present = (value) => value != null && value !== false;
  if (classes.length) element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (present(value)) element.setAttribute(key, value);
  }
  element.append(...children.flat(Infinity).filter(present));
  return element;
}

let pointedAt = null;
let held = null;
addEventListener("pointerover", ({ target }) => (pointedAt = target.closest(".list")));
addEventListener("pointerout", () => (pointedAt = null));

/** As `show`, but the list under the pointer keeps its rows where they are, so a click opens what was aimed at. */
export function update(region, ...children) {
  const list = (held = pointedAt);
  const top = list?.getBoundingClientRect().top;
  show(region, ...children);
  held = null;
  if (list?.isConnected) scrollBy(0, list.getBoundingClientRect().top - top);
}

/** Changes only what differs, so that an update takes neither the focus nor a selection away. */
export function show(region, ...children) {
  const link = region.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const section = link && document.activeElement.closest("section");
  patchChildren(region, h("div", ...children));
  // Rows move as scores change, and Enter must still open the agent that was chosen.
  if (link && document.activeElement.getAttribute("href") !== link) {
    const links = [...(section?.isConnected ? section : region).querySelectorAll("a")];
    links.find((other) => other.getAttribute("href") === link)?.focus({ preventScroll: true });
  }
}

function patchChildren(parent, wanted) {
  const fresh = [...wanted.childNodes];
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
  fresh.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) patch(old, node);
  });
}

function patch(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  if (old === held) return patchInPlace(old, node);
  for (const name of old.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice.
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  patchChildren(old, node);
}

function patchInPlace(list, wanted) {
  const rows = new Map([...wanted.children].map((row) => [row.dataset.key, row]));
  for (const row of list.children) {
    if (rows.has(row.dataset.key)) patch(row, rows.get(row.dataset.key));
  }
}
