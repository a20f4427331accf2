// The map of nodes and cards, with the queues as its legend and the latest decisions beside it.

import { address, go, moment } from "../address.js";
import { queueColour } from "../colours.js";
import { fill, html } from "../dom.js";
import { amount, clock, count, number } from "../format.js";
import { NodeMap } from "../map/node-map.js";
import { kindTag, stepLines } from "../parts/decision.js";
import { choice, searchField } from "../parts/fields.js";
import { card, key, link, message, swatch } from "../parts/pieces.js";
import { barScale, inTreeOrder, shareBar, shareLegend } from "../parts/shares.js";
import { get } from "../requests.js";

const LATEST_DECISIONS = 8;
const STEPS_SHOWN = 2;

const map = new NodeMap();
const tally = html("span.quiet.tally", { role: "status" });
const nothing = html("div");
const queues = html("div.queue-list");
const latest = html("ol.latest");

export const title = "Cluster";
/** Until the server's fold has come by, it cannot say what a decision changed. */
export let followsIndex = false;
export const element = html(
  "div.cluster",
  card(
    "Nodes",
    [
      tally,
      searchField("Filter by node, label, model, queue or pod"),
      choice("only", "Which nodes", {
        all: "All",
        free: "Free card",
        shared: "Shared",
        changing: "Changing",
        faulty: "Faulty",
      }),
      choice("zoom", "Size", { auto: "Auto", large: "L", medium: "M", small: "S" }),
    ],
    nothing,
    map.element,
    html(
      "ul.legend",
      key("use", "In use, in its queue's colour"),
      key("free", "Free"),
      key("slice", "Free slice"),
      key("leaving", "Leaving"),
      key("held", "Held for a nominated pod"),
      key("cutting", "Being repartitioned"),
      key("fault", "Takes no new pods"),
    ),
  ),
  html(
    "div.rail",
    card("Queues", html("span.quiet", "GPUs in use / quota"), queues, shareLegend()),
    card("Latest decisions", null, latest),
  ),
);

export async function load({ q, only, zoom, queue, node }, state, signal) {
  const at = state.offset;
  const [found, feed] = await Promise.all([
    get("nodes", { at, q, only }, signal),
    get("decisions", { at, limit: LATEST_DECISIONS }, signal),
  ]);
  return () => {
    followsIndex = feed.decisions.some((row) => row.took_effect === null);
    const shown = found.nodes.length;
    tally.textContent =
      shown === found.total ? number(shown) : `${number(shown)} of ${number(found.total)}`;
    const why = found.total
      ? ["No node matches", `The filter rules out all ${count(found.total, "node")}.`]
      : ["No nodes", "The cluster has none at this moment."];
    fill(nothing, !shown && message(...why));
    map.show(found, state, { zoom, queue, node });
    const scale = barScale(state, "gpu");
    fill(
      queues,
      inTreeOrder(state.queues).map((each) => queueRow(state, each, scale)),
    );
    fill(
      latest,
      feed.decisions.length ? feed.decisions.map(decisionRow) : html("li.quiet", "None so far."),
    );
  };
}

function queueRow(state, { queue, depth }, scale) {
  const isChosen = address.queue === queue.name;
  return html(
    "button.queue-row",
    {
      "aria-pressed": isChosen,
      "data-key": queue.name,
      title: "Pick out its pods on the map",
      onclick: () => go({ queue: isChosen ? null : queue.name }),
    },
    html(
      "span.queue",
      { style: { paddingLeft: `${Math.min(depth, 4) * 12}px` } },
      !queue.children.length && swatch(queueColour(state, queue.name)),
      queue.name,
    ),
    shareBar(state, queue, "gpu", scale),
    html(
      "span.figure",
      amount("gpu", queue.allocated.gpu),
      html("span.quiet", ` / ${amount("gpu", queue.deserved.gpu)}`),
    ),
  );
}

function decisionRow(row) {
  const toMoment = link(moment(row.offset), html("time", clock(row.time_ms)));
  toMoment.title = "Go to this moment";
  return html("li", html("div", kindTag(row), toMoment), html("div", stepLines(row, STEPS_SHOWN)));
}
