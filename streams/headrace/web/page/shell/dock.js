// The time controls: the slider, stepping by decision, and live mode.

import { address, go, moment, onMove } from "../address.js";
import { byId, fill, html, svg } from "../dom.js";
import { count, number, percent, tickTime, timestamp } from "../format.js";
import { bandPath, stacked } from "../parts/bands.js";
import { link } from "../parts/pieces.js";
import { ApiError, OtherPoolError, get } from "../requests.js";

const TICKS = 6;
const WIDTH = 1000;

const slider = byId("slider");
let extent = { first: 0, last: -1 };
/** The offset of the address's moment, once that has been read. */
let shown = null;
let drawn = null;
let drawnMs = 0;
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
  [drawn, drawnMs] = [state.offset, state.time_ms];
  byId("time").textContent = state.time_ms ? `${timestamp(state.time_ms)} UTC` : "No time yet";
  slider.ariaValueText = `Offset ${state.offset}, ${byId("time").textContent}`;
  place();
}

/** GPUs allocated by queue, behind the slider and on its scale of offsets. */
export function showBackdrop(history, { first, last, surveyed }) {
  const xs = history.offset.map((offset) => (WIDTH * (offset - first)) / Math.max(1, last - first));
  const most = Math.max(...history.capacity, ...history.allocated) || 1;
  const bands = stacked(history).map(({ variable, lower, upper }) =>
    svg("path", {
      d: bandPath(xs, lower, upper, (value) => 100 - (100 * value) / most),
      style: { fill: `var(${variable})` },
    }),
  );
  const read = percent(surveyed + 1 - first, last + 1 - first);
  const isBehind = last - surveyed > (last - first) / 50 + 10;
  fill(
    byId("backdrop"),
    svg("svg", { viewBox: `0 0 ${WIDTH} 100`, preserveAspectRatio: "none" }, bands),
    isBehind && html("span.reading", `Reading history, ${read}`),
  );
  const mark = ({ offset, pods }) => {
    const element = link(moment(offset));
    element.title =
      element.ariaLabel = `${count(pods, "pod")} evicted, from offset ${number(offset)}`;
    // There may be hundreds, and the keyboard has the list of decisions.
    element.tabIndex = -1;
    element.style.left = `${(100 * (offset - first)) / Math.max(1, last - first)}%`;
    return element;
  };
  fill(byId("marks"), history.evictions.map(mark));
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
      if (!(error instanceof ApiError || error instanceof OtherPoolError)) throw error;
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

/** The server reads times. These forms are the page's own, in which no zone means UTC. */
function asAddress(text) {
  if (/^\d\d:\d\d(:\d\d)?$/.test(text)) return `${timestamp(drawnMs).slice(0, 10)} ${text}`;
  if (/^\d{4}-\d\d-\d\d[ T][\d:.]+$/i.test(text)) return `${text.replace(" ", "T")}Z`;
  return text.replace(/^offset\s*|,/gi, "");
}

slider.addEventListener("input", () => go(moment(slider.value), { fleeting: true }));
byId("previous").addEventListener("click", () => step("previous"));
byId("next").addEventListener("click", () => step("next"));
byId("live").addEventListener("click", toggleLive);
byId("jump").addEventListener("keydown", ({ key, target }) => {
  if (key !== "Enter" || !target.value.trim()) return;
  go(moment(asAddress(target.value.trim())));
  target.value = "";
});
onMove((before) => {
  const isOtherPool = before.pool !== address.pool;
  if (isOtherPool || before.at !== address.at) shown = null;
  if (isOtherPool || steps?.at !== address.at) steps = null;
  place();
});
