// The feed of decisions, from the page's moment back.

import { subject } from "../address.js";
import { fill, html } from "../dom.js";
import { count, number, timestamp } from "../format.js";
import { kindTag, stepLines } from "../parts/decision.js";
import { choice, searchField } from "../parts/fields.js";
import { card, link, message, offsetLink, table } from "../parts/pieces.js";
import { get } from "../requests.js";

const PAGE = 50;
// The server searches only so far for one request. After this many, the user says whether to go on.
const MAX_REQUESTS = 8;
const ALL_STEPS = 100_000;
const KINDS = {
  all: "All",
  bind: "Bind",
  evict: "Evict",
  hold: "Nominate",
  partition: "Repartition",
  pending: "Pending",
};
const HEADINGS = ["#Offset", "Time, UTC", "Decision", "For", "Steps"];

const list = html("div.scroll.folding.feed");
const pager = html("footer.pager");
let shownPage = null;

export const title = "Decisions";
/** Until the server's fold has come by, it cannot say whether a decision took effect. */
export let followsIndex = false;
export const element = html(
  "div.stack",
  card(
    "Decisions",
    [searchField("Search pods, jobs, nodes and reasons"), choice("kind", "Kind", KINDS)],
    list,
    pager,
  ),
);

export async function load({ q, kind, cursor, full }, state, signal) {
  const rows = [];
  let next = cursor;
  for (let made = 0; made < MAX_REQUESTS && rows.length < PAGE && next !== null; made++) {
    const found = await get(
      "decisions",
      { at: state.offset, q, kind, cursor: next, limit: PAGE - rows.length },
      signal,
    );
    rows.push(...found.decisions);
    next = found.cursor;
  }
  const opened = rows.find((row) => `${row.offset}.${row.position}` === full);
  if (opened) {
    const whole = { at: state.offset, q, cursor: full, limit: 1, steps: ALL_STEPS };
    [{ steps: opened.steps }] = (await get("decisions", whole, signal)).decisions;
  }
  return () => {
    followsIndex = rows.some((row) => row.took_effect === null);
    const reach = next ? `back to offset ${number(parseInt(next))}` : "back to the log's start";
    const empty =
      q || kind
        ? ["No decision matches", `The search went ${reach}.`]
        : ["No decisions", `There are none from this moment ${reach}.`];
    fill(list, rows.length ? table(HEADINGS, rows.map(cells)) : message(...empty));
    if (shownPage !== (shownPage = String([q, kind, cursor]))) list.scrollTop = 0;
    fill(
      pager,
      html(
        "span.quiet",
        `${count(rows.length, "row")}, ${reach}`,
        followsIndex && ". Whether they took effect is still being checked",
      ),
      cursor && link({ cursor: null }, "Newest"),
      next && link({ cursor: next }, "Older"),
    );
  };
}

function cells(row) {
  const isLone = row.steps.some((step) => step.pod === row.job);
  return [
    offsetLink(row.offset),
    html("time", timestamp(row.time_ms)),
    [kindTag(row), row.took_effect === false && html("span.quiet", " no effect")],
    row.kind === "pending"
      ? html("span.quiet", row.action)
      : isLone
        ? row.job
        : row.job && link(subject("job", row.job, row.offset), row.job),
    stepLines(row),
  ];
}
