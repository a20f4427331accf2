// The time controls: the slider, stepping by decision, and live mode.

import { address, go, moment, onMove } from "../address.js";
import { byId, fill, html, svg } from "../dom.js";
import { number, percent, tickTime, timestamp } from "../format.js";
import { bandPath, stacked } from "../parts/bands.js";
import { ApiError, get } from "../requests.js";

const TICKS = 6;
const WIDTH = 1000;

const slider = byId("slider");
let extent = { first: 0, last: -1 };
/** The offset of the address's moment, once that has been read. */
let shown = null;
let drawn = null;
/** The presses that wait, and the moment that they have reached. */
let steps = null;

const askedOffset = () => (/^\d+$/.test(address.at ?? "") ? Number(address.at) : null);

export function showExtent(log) {
  extent = log;
  place();
}

/** The moment on show may trail the one that the address names. */
export function showMoment(state, isLatest) {
  if (isLatest) shown = state.offset;
  drawn = state.offset;
  byId("time").textContent = state.time_ms ? `${timestamp(state.time_ms)} UTC` : "No time yet";
  slider.ariaValueText = `Offset ${state.offset}, ${byId("time").textContent}`;
  place();
}

/** GPUs allocated by queue, behind the slider and on its scale of offsets. */
export function showBackdrop(history, { first, last, surveyed }) {
  const xs = history.offset.map((offset) => (WIDTH * (offset - first)) / Math.max(1, last - first));
  const most = Math.max(...history.capacity, ...history.allocated) || 1;
  const bands = stacked(history).map(({ colour, lower, upper }) =>
    svg("path", {
      d: bandPath(xs, xs.at(-1), lower, upper, (value) => 100 - (100 * value) / most),
      style: { fill: colour },
    }),
  );
  const read = percent(surveyed + 1 - first, last + 1 - first);
  const isBehind = last - surveyed > (last - first) / 50 + 10;
  fill(
    byId("backdrop"),
    svg("svg", { viewBox: `0 0 ${WIDTH} 100`, preserveAspectRatio: "none" }, bands),
    isBehind && html("span.reading", `Reading history, ${read}`),
  );
  const span = history.time_ms.at(-1) - history.time_ms[0];
  const ticks = Array.from({ length: TICKS + 1 }, (_, tick) => {
    const offset = first + ((last - first) * tick) / TICKS;
    const sample = Math.max(
      0,
      history.offset.findLastIndex((each) => each <= offset),
    );
    const isKnown = history.offset.length && (!isBehind || offset <= surveyed);
    return isKnown ? tickTime(history.time_ms[sample], span) : "";
  });
  fill(
    byId("ticks"),
    ticks.map((text, tick) => html("span", text !== ticks[tick - 1] && text)),
  );
}

/** Presses queue up, so that each moves by one decision. Any other move in time drops them. */
export function step(to) {
  const queue = (steps ??= { at: address.at, done: Promise.resolve() });
  queue.done = queue.done.then(async () => {
    if (queue !== steps) return;
    try {
      const { offset } = await get("step", { at: address.at ?? shown, to });
      if (queue !== steps || offset < 0) return;
      queue.at = String(offset);
      go(moment(offset));
    } catch (error) {
      // The page already says why this moment cannot be read.
      if (!(error instanceof ApiError)) throw error;
    }
  });
}

export function toggleLive() {
  const offset = shown ?? extent.last;
  if (address.at) go(moment(null));
  else if (offset >= 0) go(moment(offset));
}

function place() {
  const { first, last } = extent;
  const offset = askedOffset() ?? (address.at ? drawn : null) ?? last;
  Object.assign(slider, {
    min: first,
    max: Math.max(first, last),
    value: offset,
    disabled: last <= first,
  });
  const isOnItsWay =
    askedOffset() !== null &&
    drawn !== null &&
    drawn !== offset &&
    offset >= first &&
    offset <= last;
  const rest = isOnItsWay ? `, reading ${number(offset)}…` : ` of ${number(Math.max(last, drawn))}`;
  byId("offset").textContent = last < 0 ? "No records" : `Offset ${number(drawn ?? offset)}${rest}`;
  byId("live").ariaPressed = String(!address.at);
}

slider.addEventListener("input", () => go(moment(slider.value), { fleeting: true }));
byId("previous").addEventListener("click", () => step("previous"));
byId("next").addEventListener("click", () => step("next"));
byId("live").addEventListener("click", toggleLive);
byId("jump").addEventListener("keydown", ({ key, target }) => {
  const text = target.value.trim().replace(/\s*UTC$/i, "");
  if (key !== "Enter" || !text) return;
  // The page shows UTC, so that is what a time without a zone means here.
  const isBareTime = /^\d{4}-\d\d-\d\d[ T][\d:.]+$/i.test(text);
  go(moment(isBareTime ? `${text.replace(" ", "T")}Z` : text.replaceAll(",", "")));
  target.value = "";
});
onMove((before) => {
  if (before.at !== address.at) shown = null;
  if (steps?.at !== address.at) steps = null;
  place();
});
