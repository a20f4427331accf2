// The URL holds all that the page shows, so any sight can be shared, and Back undoes any move.

// Typing and dragging share one entry in the browser's history, until they pause this long.
const SETTLE_MS = 400;
// Browsers refuse writes to their history beyond a rate, of which 100 in 10 s is the lowest.
const RATE_WINDOW_MS = 10_000;
const MAX_PROMPT_WRITES = 50;
const SLOWED_WRITE_MS = 250;

const listeners = [];
let recentWrites = 0;
let slowedWrite = null;
let lastFleetingMs = -Infinity;
let hasEntry = false;

export let address = fromLocation();

export function onMove(listener) {
  listeners.push(listener);
}

/** An empty value removes its parameter. */
export function go(changes, { fleeting = false } = {}) {
  if (!fleeting || performance.now() - lastFleetingMs > SETTLE_MS) {
    if (slowedWrite) record();
    hasEntry = false;
  }
  lastFleetingMs = fleeting ? performance.now() : -Infinity;
  const before = address;
  address = changed(changes);
  // At once, or a reload or a copied link would bring back the sight before.
  if (!fleeting || recentWrites < MAX_PROMPT_WRITES) record();
  else slowedWrite ??= setTimeout(record, SLOWED_WRITE_MS);
  for (const listener of listeners) listener(before);
}

export function hrefOf(changes) {
  const query = String(new URLSearchParams(changed(changes)));
  return location.pathname + (query && `?${query.replaceAll("%2F", "/").replaceAll("%3A", ":")}`);
}

/** The changes that go to an offset or a time. Null follows the log's end. */
export const moment = (at) => ({ at, cursor: null, skip: null, asof: null });

/** The changes that open the panel on a pod, a job or a node: as of a decision, if one is given. */
export function subject(kind, name, asof = null) {
  return { pod: null, job: null, node: null, [kind]: name, asof };
}

function changed(changes) {
  const entries = Object.entries({ ...address, ...changes });
  const kept = entries.filter(([, value]) => value != null && value !== "");
  return Object.fromEntries(kept.map(([name, value]) => [name, String(value)]));
}

function record() {
  clearTimeout(slowedWrite);
  slowedWrite = null;
  if (hrefOf({}) === location.pathname + location.search) return;
  history[hasEntry ? "replaceState" : "pushState"](null, "", hrefOf({}));
  hasEntry = true;
  recentWrites += 1;
  setTimeout(() => (recentWrites -= 1), RATE_WINDOW_MS);
}

function fromLocation() {
  return Object.fromEntries([...new URLSearchParams(location.search)].filter(([, value]) => value));
}

addEventListener("popstate", () => {
  clearTimeout(slowedWrite);
  slowedWrite = null;
  lastFleetingMs = -Infinity;
  const before = address;
  address = fromLocation();
  for (const listener of listeners) listener(before);
});
