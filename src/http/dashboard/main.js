// Shows the page that the address names, and keeps it current.

import { agentPage } from "./agent.js";
import { get, hasToken, setToken } from "./api.js";
import { h, show } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { counted, fleetLink, number } from "./parts.js";

const PAGE_MS = 2000;
const SERVICE_MS = 10_000;
const TYPING_MS = 250;
// These follow style.css.
const LAYOUT = { padding: 34, side: 356, twoColumns: matchMedia("(min-width: 960px)") };

const [page, filters, login, problem, pause, service] = ["page", "filters", "login", "problem", "pause", "service"].map(
  (id) => document.getElementById(id),
);
const main = document.querySelector("main");
let load, draw, typing;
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
  try {
    const drawing = await load();
    if (!isLatest()) return;
    draw = drawing;
    problem.hidden = login.hidden = true;
    main.hidden = false;
  } catch (error) {
    if (isLatest()) complain(error);
  }
  redraw();
});

const refreshService = repeat(SERVICE_MS, async () => {
  const stats = await get("stats").catch(() => null);
  if (!stats) return show(service);
  const { dead_letters = 0, rejected = 0 } = stats.counters;
  const figure = (text, worrying, title) => h("span", { class: worrying && "worrying", title }, text);
  show(
    service,
    figure(`${counted(stats.reports_last_hour, "report")} in the last hour`),
    figure(`lag ${number(stats.lag)}`, false, "Records waiting to be scored or stored"),
    figure(counted(dead_letters, "dead letter"), dead_letters > 0, "Kafka records that couldn't be used"),
    figure(`${number(rejected)} rejected`, rejected > 0, "Events refused over HTTP"),
  );
});

function redraw() {
  const whole = Math.max(page.clientWidth - LAYOUT.padding, 200);
  show(page, draw?.({ whole, column: LAYOUT.twoColumns.matches ? whole - LAYOUT.side : whole }));
}

function complain({ status, message }) {
  const locked = status === 401;
  login.hidden = !locked;
  main.hidden = locked;
  problem.hidden = locked && !hasToken();
  const stale = draw ? " What is shown is out of date." : "";
  show(problem, locked ? "That token is wrong." : `Can't load this page: ${message}.${stale}`);
  if (locked) login.token.focus();
}

function navigate() {
  const [path, query] = location.hash.split(/\?(.*)/s);
  const address = Object.fromEntries(new URLSearchParams(query));
  const isAgent = path === "#/agent";
  if (isAgent || filters.hidden) {
    draw = null;
    redraw();
  }
  filters.hidden = isAgent;
  for (const field of filters.elements) field.value = address[field.name] ?? "";
  document.title = `${isAgent ? address.id : "Fleet"} · rotwatch`;
  load = isAgent ? agentPage(address) : fleetPage(address);
  refresh();
}

function applyFilters() {
  if (filters.hidden || !filters.checkValidity()) return;
  history.replaceState(null, "", fleetLink(Object.fromEntries([...new FormData(filters)].filter(([, value]) => value))));
  navigate();
}

filters.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilters, TYPING_MS);
});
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
addEventListener("keydown", (event) => {
  if (event.key === "/" && !filters.hidden && !event.target.matches("input")) {
    event.preventDefault();
    filters.search.focus();
  }
});
addEventListener("hashchange", () => {
  navigate();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("resize", redraw);
navigate();
refreshService();
