// The side panel, which shows a node, or the explanation of a pod or a job.

import { address, go, onMove, subject } from "../address.js";
import { byId, fill, html } from "../dom.js";
import { number } from "../format.js";
import { explanation } from "../panels/explanation.js";
import { nodeDetail } from "../panels/node.js";
import { link, message } from "../parts/pieces.js";
import { Latest, get, mayPass } from "../requests.js";
import { inPool, otherPools } from "./pools.js";

const RETRY_MS = 2000;

const panel = byId("panel");
const body = byId("panel-body");
/** What to show: an address, and the state that was read for that very address. */
let wanted = null;
let opener = null;

const kindOf = (place) => ["pod", "job", "node"].find((kind) => place[kind]);
const nameOf = (place) => `${kindOf(place)} ${place[kindOf(place)]} ${place.asof}`;
const keyOf = ({ asked, state }) => JSON.stringify([nameOf(asked), asked.at, state.offset]);

const loader = new Latest(() => wanted, load, fail);

/** For a moment that the page cannot read. */
export function showPanelError(error) {
  wanted = null;
  showError(error);
}

/** So that the next state is asked about, even at the same offset. */
export function forgetPanel() {
  wanted = null;
}

/** Call with each state that the page shows, and the address that it was read for. */
export function showPanel(asked, state) {
  const next = { asked, state };
  if (!kindOf(asked) || nameOf(asked) !== nameOf(address)) return;
  if (wanted && keyOf(wanted) === keyOf(next)) return;
  const isNews = wanted && !wanted.asked.at && !asked.at;
  wanted = next;
  if (isNews) return loader.soon();
  body.ariaBusy = "true";
  loader.now();
}

export function closePanel() {
  if (!panel.hidden) go(subject("pod", null));
}

async function load(request, signal) {
  if (!request || request.asked.pool !== address.pool) return;
  const { asked, state } = request;
  const kind = kindOf(asked);
  const query = { name: asked[kind], at: asked.asof ?? state.offset };
  const content =
    kind === "node"
      ? nodeDetail(await get("node", query, signal), state)
      : explanation(await get("explain", { ...query, job: kind === "job" }, signal), state);
  // As in the views, a moment that the slider has just left is shown until the next one comes.
  if (!wanted || nameOf(asked) !== nameOf(address)) return;
  body.ariaBusy = "false";
  const later = link({ asof: null }, "Show what came after");
  const isPast = Number(asked.asof) < state.offset;
  const note = `As of the decision at offset ${number(Number(asked.asof))}. `;
  fill(body, isPast && html("p.quiet", note, later), content);
}

function fail(error, request) {
  const { asked } = request;
  if (wanted && nameOf(asked) === nameOf(address) && asked.at === address.at) showError(error);
  if (wanted !== request) return;
  if (mayPass(error)) setTimeout(() => wanted === request && loader.soon(), RETRY_MS);
  else forgetPanel();
}

function showError(error) {
  const [isAbsent, kind] = [error.status === 404, kindOf(address)];
  const elsewhere = (pool) =>
    link({ ...inPool(pool), ...subject(kind, address[kind]) }, `Look in pool ${pool}`);
  body.ariaBusy = "false";
  fill(
    body,
    message(
      isAbsent ? "Not found at this moment" : "That cannot be shown",
      mayPass(error) ? `${error.message} Trying again…` : error.message,
      isAbsent && kind && otherPools().map(elsewhere),
    ),
  );
}

function open(before) {
  if (nameOf(before) === nameOf(address)) return;
  const kind = kindOf(address);
  const hadFocus = panel.contains(document.activeElement);
  if (!hadFocus) opener = document.activeElement;
  wanted = null;
  panel.hidden = !kind;
  if (!kind) return hadFocus && refocus();
  byId("panel-kind").textContent = kind === "node" ? "Node" : "Explanation";
  byId("panel-title").textContent = address[kind];
  fill(body, message(kind === "node" ? "Reading…" : "Working it out…"));
  panel.focus();
  // The view has just lost room to the panel.
  if (byId("main").contains(opener)) opener.scrollIntoView({ block: "nearest" });
}

function refocus() {
  const { key } = opener.dataset;
  // A view that has been drawn again has a new element in the place of the old.
  const heir = key && byId("main").querySelector(`[data-key="${CSS.escape(key)}"]`);
  (opener.isConnected ? opener : heir)?.focus();
}

byId("panel-close").addEventListener("click", closePanel);
byId("explain").addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter" && target.value.trim()) go(subject("pod", target.value.trim()));
});
onMove(open);
open({});
