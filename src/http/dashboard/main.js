// Shows the page that the address names, and keeps it current.

import { readAddress, rememberFleet } from "./address.js";
import { agentPage } from "./agent.js";
import { hasToken, setToken } from "./api.js";
import { show, update } from "./dom.js";
import { fillFilters, watchFilters } from "./filters.js";
import { fleetPage } from "./fleet.js";
import { moment } from "./parts.js";
import { serviceFigures } from "./service.js";

const PAGE_MS = 2000;
const SERVICE_MS = 10_000;
const SLOW_MS = 5000;
// These follow style.css.
const LAYOUT = { padding: 34, gap: 16, side: 340, twoColumns: matchMedia("(min-width: 960px)") };

const [page, filters, login, problem, pause, service] = ["page", "filters", "login", "problem", "pause", "service"].map(
  (id) => document.getElementById(id),
);
const main = document.querySelector("main");
const scrolls = new Map();
/** The address in force: its `hash`, its `subject` (the fleet, or a session), how to `load` it, and where to `scroll`. */
let view = {};
/** What is on the page: the `view` that it is of, how to `draw` it, and when it was `loaded`. */
let shown = null;
let paused = false;

/** Calls `work` `interval` after it last finished, or sooner when the returned function is called. */
function repeat(interval, work) {
  let timer;
  let turn = 0;
  const run = async () => {
    const mine = ++turn;
    clearTimeout(timer);
    await work(() => mine === turn);
    if (mine === turn) wait();
  };
  const wait = () => {
    timer = setTimeout(() => (paused || document.hidden || !login.hidden ? wait() : run()), interval);
  };
  return run;
}

const refresh = repeat(PAGE_MS, async (isLatest) => {
  const slow = setTimeout(() => isLatest() && complain({ message: "rotwatch is slow to answer" }), SLOW_MS);
  try {
    const draw = await view.load();
    if (!isLatest()) return;
    const isNew = shown?.view !== view;
    shown = { view, draw, loaded: Date.now() };
    problem.hidden = login.hidden = true;
    main.hidden = false;
    redraw(isNew ? show : update);
    if (view.scroll != null) scrollTo(0, view.scroll);
    view.scroll = null;
  } catch (error) {
    if (isLatest()) complain(error);
  } finally {
    clearTimeout(slow);
  }
});

const refreshService = repeat(SERVICE_MS, async () => show(service, await serviceFigures()));

function redraw(put = show) {
  const { padding, gap, side, twoColumns } = LAYOUT;
  const whole = Math.max(page.clientWidth - padding, 200);
  const widths = twoColumns.matches ? { column: whole - side - gap, side: side - padding } : { column: whole, side: whole };
  page.ariaBusy = shown?.view !== view;
  put(page, shown?.draw(widths));
}

function complain({ status, message }) {
  // Rows that were chosen by other filters would pass for an answer to these.
  if (shown?.view !== view) shown = null;
  redraw(update);
  const locked = status === 401;
  login.hidden = !locked;
  main.hidden = locked;
  problem.hidden = locked && !hasToken();
  const stale = shown ? ` What is shown is from ${moment(shown.loaded)}.` : "";
  show(problem, locked ? "That token is wrong." : `Can't load this page: ${message}.${stale}`);
  if (locked) login.token.focus();
}

/** Another subject starts where its address was last left. A change of filter or order keeps the reader's place. */
function navigate() {
  const { isAgent, address } = readAddress();
  const subject = JSON.stringify([isAgent, address.id, address.session]);
  const isAnother = subject !== view.subject;
  const hash = location.hash || "#/";
  if (shown) scrolls.set(view.hash, scrollY);
  view = { hash, subject, load: isAgent ? agentPage(address) : fleetPage(address) };
  if (isAnother) {
    view.scroll = scrolls.get(hash) ?? 0;
    shown = null;
  }
  if (!isAgent) rememberFleet();
  filters.hidden = isAgent;
  document.title = `${isAgent ? address.id : "Fleet"} · rotwatch`;
  redraw(update);
  refresh();
  return isAnother;
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(login.token.value);
  login.reset();
  refresh();
  refreshService();
});
pause.addEventListener("click", () => {
  paused = !paused;
  show(pause, paused ? "Resume updates" : "Pause updates");
  if (!paused) refresh();
});
page.addEventListener("click", ({ target }) => target.closest(".pager a")?.closest("section").scrollIntoView());
addEventListener("hashchange", () => {
  // In this order, since fewer filters make the page shorter before its place is noted.
  if (navigate()) main.focus({ preventScroll: true });
  fillFilters(readAddress().address);
});
addEventListener("resize", () => redraw(update));
history.scrollRestoration = "manual";
watchFilters(navigate);
fillFilters(readAddress().address);
navigate();
refreshService();
