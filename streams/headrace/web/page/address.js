// The URL holds all that the page shows, so any sight can be shared, and Back undoes any move.

// Typing and dragging make one entry in the browser's history, once they pause this long.
const SETTLE_MS = 400;

const listeners = [];
let unsettled = null;

export let address = fromLocation();

export function onMove(listener) {
  listeners.push(listener);
}

/** An empty value removes its parameter. */
export function go(changes, { fleeting = false } = {}) {
  if (!fleeting && unsettled) record();
  clearTimeout(unsettled);
  const before = address;
  address = changed(changes);
  if (fleeting) unsettled = setTimeout(record, SETTLE_MS);
  else record();
  for (const listener of listeners) listener(before);
}

export function hrefOf(changes) {
  const query = String(new URLSearchParams(changed(changes)));
  return location.pathname + (query && `?${query.replaceAll("%2F", "/").replaceAll("%3A", ":")}`);
}

/** The changes that go to an offset or a time. Null follows the log's end. */
export const moment = (at) => ({ at, cursor: null, skip: null });

/** The changes that open the panel on a pod, a job or a node. */
export const subject = (kind, name) => ({ pod: null, job: null, node: null, [kind]: name });

function changed(changes) {
  const entries = Object.entries({ ...address, ...changes });
  const kept = entries.filter(([, value]) => value != null && value !== "");
  return Object.fromEntries(kept.map(([name, value]) => [name, String(value)]));
}

function record() {
  clearTimeout(unsettled);
  unsettled = null;
  if (hrefOf({}) !== location.pathname + location.search) history.pushState(null, "", hrefOf({}));
}

function fromLocation() {
  return Object.fromEntries([...new URLSearchParams(location.search)].filter(([, value]) => value));
}

addEventListener("popstate", () => {
  clearTimeout(unsettled);
  unsettled = null;
  const before = address;
  address = fromLocation();
  for (const listener of listeners) listener(before);
});
