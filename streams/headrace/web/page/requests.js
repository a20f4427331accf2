// Asking the server, and dropping what has gone stale.

import { address } from "./address.js";
import { betweenClicks } from "./dom.js";

// A drag shows each answer that comes this soon, and gives up on slower ones.
const PATIENCE_MS = 250;
// Following a growing log leaves the server idle for twice as long as it keeps it busy.
const REST_PER_WORK = 2;

export class ApiError extends Error {
  /** The status is 0 if the server did not answer. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The answer is of a pool that the page has left. That move has asked for all that it needs. */
export class OtherPoolError extends Error {}

/** Whether the same request may go better later. */
export const mayPass = (error) => ![400, 404, 410].includes(error.status);

export async function get(route, parameters = {}, signal = undefined) {
  // An empty log's last offset is -1, which is no offset to ask for.
  const { pool } = address;
  const all = Object.entries({ ...parameters, pool });
  const given = all.filter(([, value]) => value != null && value !== -1);
  // Without the credentials of a URL that has them, which `fetch` would refuse.
  const url = new URL(
    `api/${route}?${new URLSearchParams(given)}`,
    location.origin + location.pathname,
  );
  let response, text;
  try {
    response = await fetch(url, { signal });
    text = await response.text();
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(0, "The dashboard's server does not answer.");
  }
  await betweenClicks();
  if (pool !== address.pool) throw new OtherPoolError();
  if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
    throw new ApiError(response.status, `The server answered with status ${response.status}.`);
  }
  if (!response.ok) throw new ApiError(response.status, JSON.parse(text).error);
  return JSON.parse(text);
}

/**
 * Runs one task at a time, and after it only the latest run that was asked for.
 *
 * A run reads its input once, when it begins. Its task and its error both get that value, since
 * the address may have moved by the time that an answer comes.
 */
export class Latest {
  #input;
  #task;
  #onError;
  #patienceMs;
  #controller = null;
  #isWanted = false;
  #timer = null;
  #restUntil = 0;

  constructor(input, task, onError, patienceMs = PATIENCE_MS) {
    this.#input = input;
    this.#patienceMs = patienceMs;
    this.#task = task;
    this.#onError = onError;
  }

  /** For the user's own move. */
  now() {
    this.#isWanted = true;
    this.#restUntil = 0;
    const running = this.#controller;
    if (running) setTimeout(() => running.abort(), this.#patienceMs);
    else this.#run();
  }

  /** For news from the log, which never cuts a run short. */
  soon() {
    this.#isWanted = true;
    if (!this.#controller) this.#schedule();
  }

  #schedule() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#run(), this.#restUntil - performance.now());
  }

  async #run() {
    clearTimeout(this.#timer);
    this.#isWanted = false;
    const { signal } = (this.#controller = new AbortController());
    const started = (this.#restUntil = performance.now());
    const input = this.#input();
    try {
      await this.#task(input, signal);
    } catch (error) {
      if (error instanceof ApiError) this.#onError(error, input);
      else if (!(signal.aborted || error instanceof OtherPoolError)) throw error;
    } finally {
      this.#controller = null;
      if (this.#restUntil) this.#restUntil += (1 + REST_PER_WORK) * (performance.now() - started);
      if (this.#isWanted) this.#schedule();
    }
  }
}
