// The side panel, which shows a node, or the explanation of a pod or a job.

import { address, go, onMove, subject } from "../address.js";
import { byId, fill } from "../dom.js";
import { explanation } from "../panels/explanation.js";
import { nodeDetail } from "../panels/node.js";
import { message } from "../parts/pieces.js";
import { Latest, get } from "../requests.js";

const panel = byId("panel");
const body = byId("panel-body");
let state = null;
let wanted = null;
let opener = null;

const kindOf = (place) => ["pod", "job", "node"].find((kind) => place[kind]);
const nameOf = (place) => `${kindOf(place)} ${place[kindOf(place)]}`;

const loader = new Latest(load, showPanelError);

export function showPanelError({ status, message: cause }) {
  body.ariaBusy = "false";
  wanted = null;
  fill(body, message(status === 404 ? "Not found at this moment" : "That cannot be shown", cause));
}

/** Call with each state that the page shows. */
export function showPanel(shown) {
  state = shown;
  const next = kindOf(address) && `${nameOf(address)} ${state.offset}`;
  if (!next || next === wanted) return;
  const isNews = !address.at && wanted?.startsWith(`${nameOf(address)} `);
  wanted = next;
  if (isNews) return loader.soon();
  body.ariaBusy = "true";
  loader.now();
}

export function closePanel() {
  if (!panel.hidden) go(subject("pod", null));
}

async function load(signal) {
  const [asked, kind, then] = [address, kindOf(address), state];
  if (!kind) return;
  const query = { name: asked[kind], at: then.offset };
  const content =
    kind === "node"
      ? nodeDetail(await get("node", query, signal), then)
      : explanation(await get("explain", { ...query, job: kind === "job" }, signal), then);
  if (nameOf(asked) !== nameOf(address)) return;
  body.ariaBusy = "false";
  fill(body, content);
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
