// Keeps every part of the page at the moment that the address names.

import { address, moment, onMove } from "./address.js";
import { byId, fill } from "./dom.js";
import { link, message } from "./parts/pieces.js";
import { ApiError, Latest, get } from "./requests.js";
import { showBackdrop, showExtent, showMoment } from "./shell/dock.js";
import { showPanel } from "./shell/panel.js";
import "./shell/shortcuts.js";
import { showSummary } from "./shell/summary.js";
import { currentView, showTabs } from "./shell/tabs.js";

const POLL_MS = 1000;
const TITLES = { 0: "No connection", 400: "That cannot be shown", 410: "That part of the log is gone" };

let log = null;
let failure = null;

const page = new Latest(load, (error) => {
  failure = error;
  byId("main").ariaBusy = "false";
  // What is on show is still true of its moment, and the banner says that the server is gone.
  if (error.status === 0 && !byId("view").hidden && byId("view").firstChild) return;
  const start = error.status === 410 && log && link(moment(log.first), "Go to the start");
  const reset = Object.fromEntries(Object.keys(address).map((name) => [name, null]));
  notify(TITLES[error.status] ?? "The log cannot be read", error.message, start, link(reset, "Show the latest"));
});

const backdrop = new Latest(
  async (signal) => showBackdrop(await get("history", {}, signal), log),
  showBanner,
);

async function load(signal) {
  const [asked, view] = [address, currentView()];
  const state = await get("state", { at: asked.at }, signal);
  const isBlank = !state.time_ms && !state.nodes;
  const render = isBlank ? null : await view.load(asked, state, signal);
  failure = null;
  byId("main").ariaBusy = String(asked !== address);
  showMoment(state, asked === address);
  showPanel(state);
  if (state.offset < 0) {
    return notify("The log is empty", "The cluster will appear here once `headrace run` records it.");
  }
  if (isBlank) {
    return notify("No cluster has been recorded yet", "Move the slider on, or wait for the first list of nodes.");
  }
  showSummary(state);
  byId("notice").hidden = true;
  byId("summary").hidden = byId("view").hidden = false;
  if (byId("view").firstChild !== view.element) fill(byId("view"), view.element);
  render();
}

function notify(title, text, ...actions) {
  byId("summary").hidden = byId("view").hidden = true;
  byId("notice").hidden = false;
  fill(byId("notice"), message(title, text, ...actions));
}

function showBanner(error) {
  const text = error ? `${error.message} Trying again…` : log.problem && `History stops short: ${log.problem}`;
  byId("banner").hidden = !text;
  if (byId("banner").textContent !== (text ?? "")) byId("banner").textContent = text;
  document.body.classList.toggle("offline", Boolean(error));
}

async function poll() {
  try {
    const before = log;
    log = await get("log");
    showBanner(null);
    showExtent(log);
    const isSurveyed = log.surveyed !== before?.surveyed;
    const hasGrown = before?.last !== log.last;
    if (isSurveyed || hasGrown) backdrop.soon();
    const mayHavePassed = failure && (hasGrown || ![400, 404, 410].includes(failure.status));
    if (mayHavePassed || (hasGrown && !address.at) || (isSurveyed && currentView().followsSurvey)) page.soon();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    showBanner(error);
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

function move() {
  byId("main").ariaBusy = "true";
  showTabs();
  page.now();
}

onMove(move);
move();
poll();
