// Keeps every part of the page at the moment that the address names.

import { address, moment, onMove } from "./address.js";
import { byId, fill } from "./dom.js";
import { link, message } from "./parts/pieces.js";
import { ApiError, Latest, OtherPoolError, get, mayPass } from "./requests.js";
import { showBackdrop, showExtent, showMoment } from "./shell/dock.js";
import { forgetPanel, showPanel, showPanelError } from "./shell/panel.js";
import { showPools } from "./shell/pools.js";
import "./shell/shortcuts.js";
import { showSummary } from "./shell/summary.js";
import { currentView, showTabs } from "./shell/tabs.js";

const POLL_MS = 1000;
// A server that has taken this long is given previews to serve while the slider moves.
const SLOW_MS = 400;
const STILL_MS = 200;
const PREVIEW_PATIENCE_MS = 3000;
const TITLES = {
  0: "No connection",
  400: "That cannot be shown",
  404: "Not found",
  410: "That part of the log is gone",
};

let log = null;
let failure = null;
let onShow = Infinity;
let isSlow = false;
let stillness = null;
let polling = null;
let lacksBackdrop = false;

const page = new Latest(() => address, load, showError);

// If a preview fails, so will the moment itself, which then says why.
const preview = new Latest(
  () => address,
  loadPreview,
  () => {},
  PREVIEW_PATIENCE_MS,
);

const backdrop = new Latest(
  () => log,
  async (extent, signal) => extent && showBackdrop(await get("history", {}, signal), extent),
  () => (lacksBackdrop = true),
);

const isBusy = () => byId("main").ariaBusy === "true";

async function load(asked, signal) {
  const patience = setTimeout(() => {
    isSlow = true;
    preview.now();
  }, SLOW_MS);
  const { state, render } = await read(asked, asked.at, signal).finally(() =>
    clearTimeout(patience),
  );
  if (isSlow && asked.at !== address.at) return;
  failure = null;
  byId("main").ariaBusy = String(asked !== address);
  showMoment(state, asked.at === address.at);
  showPanel(asked, state);
  show(state, render);
}

function showError(error, asked) {
  // Every move is followed by a load of its own.
  if (asked !== address) return;
  failure = error;
  byId("main").ariaBusy = "false";
  // What is on show is still true of its moment, and the banner says that the server is gone.
  if (error.status === 0 && !byId("view").hidden && byId("view").firstChild) return;
  showPanelError(error);
  const start = error.status === 410 && log && link(moment(log.first), "Go to the start");
  const reset = Object.fromEntries(Object.keys(address).map((name) => [name, null]));
  if (error.status !== 404) reset.pool = address.pool;
  notify(
    TITLES[error.status] ?? "The log cannot be read",
    error.message,
    start,
    link(reset, "Show the latest"),
  );
}

/** The nearest moment that the server has ready, if it is nearer than the one on show. */
async function loadPreview(asked, signal) {
  const distance = (offset) => Math.abs(offset - Number(address.at));
  const isNearer = (offset, other) => distance(offset) < distance(other);
  const nearest =
    log?.previews.reduce((best, offset) => (isNearer(offset, best) ? offset : best), onShow) ??
    onShow;
  if (nearest === onShow || asked.q || asked.only || asked.reason) return;
  const { state, render } = await read(asked, nearest, signal);
  if (!isBusy() || asked.view !== address.view || !isNearer(nearest, onShow)) return;
  showMoment(state, false);
  show(state, render);
}

async function read(asked, at, signal) {
  const view = currentView();
  const state = await get("state", { at }, signal);
  if (!state.time_ms && !state.nodes) return { state };
  const draw = await view.load(asked, state, signal);
  const render = () => {
    if (byId("view").firstChild !== view.element) fill(byId("view"), view.element);
    draw();
  };
  return { state, render };
}

function show(state, render) {
  onShow = state.offset;
  if (state.offset < 0) {
    return notify(
      "The log is empty",
      "The cluster will appear here once `headrace run` records it.",
    );
  }
  if (!render) {
    return notify(
      "No cluster has been recorded yet",
      "Move the slider on, or wait for the first list of nodes.",
    );
  }
  showSummary(state);
  byId("notice").hidden = true;
  byId("summary").hidden = byId("view").hidden = false;
  render();
}

function notify(title, text, ...actions) {
  byId("summary").hidden = byId("view").hidden = true;
  byId("notice").hidden = false;
  fill(byId("notice"), message(title, text, ...actions));
}

function showBanner(error) {
  const text = error
    ? `${error.message} Trying again…`
    : log.problem && `History stops short: ${log.problem}`;
  byId("banner").hidden = !text;
  if (byId("banner").textContent !== (text ?? "")) byId("banner").textContent = text;
  document.body.classList.toggle("offline", Boolean(error));
}

async function poll() {
  try {
    showLog(await get("log"));
  } catch (error) {
    if (error instanceof ApiError) showBanner(error);
    else if (!(error instanceof OtherPoolError)) throw error;
  } finally {
    clearTimeout(polling);
    polling = setTimeout(poll, POLL_MS);
  }
}

function showLog(latest) {
  // With a new session the log may be another one, in which the same offsets mean something else.
  const isAnother = log && log.session !== latest.session;
  const before = isAnother ? null : log;
  log = latest;
  if (isAnother) forgetPanel();
  showBanner(null);
  showPools(log.pools);
  showExtent(log);
  const isIndexed = log.surveyed !== before?.surveyed;
  const hasGrown = before?.last !== log.last;
  if (isIndexed || hasGrown || before.first !== log.first || lacksBackdrop) backdrop.soon();
  lacksBackdrop = false;
  const isNews = (hasGrown && !address.at) || (isIndexed && currentView().followsIndex);
  if (isAnother || isNews || (failure && (hasGrown || mayPass(failure)))) page.soon();
}

function move(before) {
  byId("main").ariaBusy = "true";
  showTabs();
  clearTimeout(stillness);
  if (before.pool !== address.pool) {
    [log, onShow] = [null, Infinity];
    forgetPanel();
    poll();
  }
  if (!isSlow || before.at === address.at) return page.now();
  // Restoring a state cannot be cut short, so it waits for the slider to rest.
  preview.now();
  stillness = setTimeout(() => page.now(), STILL_MS);
}

onMove(move);
move(address);
poll();
