// The tree of queues, and the bar that sets a queue's use against what it may have.

import { queueColour } from "../colours.js";
import { html } from "../dom.js";
import { amount } from "../format.js";
import { key } from "./pieces.js";

/** Parents before their children, each with its depth. Those outside the tree come last. */
export function inTreeOrder(queues) {
  const byName = new Map(queues.map((queue) => [queue.name, queue]));
  const ordered = [];
  const stack = queues
    .filter((queue) => !queue.parent && !queue.problem)
    .map((queue) => ({ queue, depth: 0 }))
    .reverse();
  while (stack.length) {
    const { queue, depth } = stack.pop();
    ordered.push({ queue, depth });
    stack.push(
      ...queue.children.map((name) => ({ queue: byName.get(name), depth: depth + 1 })).reverse(),
    );
  }
  return [
    ...ordered,
    ...queues.filter((queue) => queue.problem).map((queue) => ({ queue, depth: 0 })),
  ];
}

/** One scale for all bars, which a vast demand cannot squash. */
export function barScale(state, resource) {
  const figures = state.queues.flatMap((queue) => [
    queue.allocated,
    queue.fair_share,
    queue.deserved,
    queue.request,
  ]);
  const most = figures.reduce((largest, figure) => Math.max(largest, figure[resource]), 0);
  return Math.min(most, state.capacity[resource] || most) || 1;
}

export function shareBar(state, queue, resource, scale) {
  const share = (name) => `${Math.min(100, (100 * queue[name][resource]) / scale)}%`;
  const said = (name) => amount(resource, queue[name][resource]);
  const title = `In use ${said("allocated")}, demand ${said("request")}, fair share ${said("fair_share")}, quota ${said("deserved")}`;
  const background = queueColour(state, queue.name);
  return html(
    "span.share",
    { role: "img", title },
    html("span.demand", { style: { width: share("request"), background } }),
    html("span.use", { style: { width: share("allocated"), background } }),
    queue.deserved[resource] >= 0 && html("span.quota", { style: { left: share("deserved") } }),
    html("span.fair", { style: { left: share("fair_share") } }),
  );
}

export function shareLegend() {
  return html(
    "ul.legend",
    key("use", "In use"),
    key("demand", "Demand"),
    key("fair", "Fair share"),
    key("quota", "Quota"),
  );
}
