// The tree of queues with their shares, and the history of one of them.

import { queueColour, queueVariable } from "../colours.js";
import { fill, html } from "../dom.js";
import { RESOURCES, amount, number, scaled, timestamp } from "../format.js";
import { Chart } from "../parts/chart.js";
import { choice } from "../parts/fields.js";
import { card, link, swatch, table, tag } from "../parts/pieces.js";
import { barScale, inTreeOrder, shareBar, shareLegend } from "../parts/shares.js";
import { get } from "../requests.js";

const HEADINGS = [
  "Queue",
  "Share",
  "#In use",
  "#Demand",
  "#Fair share",
  "#Quota",
  "#Limit",
  "#Weight",
  "Standing",
];
const BUDGET_TONES = { ok: "plain", low: "warn", spent: "bad" };

const tree = html("div.scroll.tree");
const heading = html("span");
const chart = new Chart();

export const title = "Queues";
export const followsIndex = true;
export const element = html(
  "div.stack",
  card("Queues", choice("resource", "Resource", RESOURCES), tree, shareLegend()),
  card(heading, html("span.quiet", "Choose a queue above"), chart.element),
);

export async function load({ resource = "gpu", queue }, state, signal) {
  const rows = inTreeOrder(state.queues);
  const name = queue ?? largest(state.queues).name;
  const history = await get("history", { resource, queue: name }, signal);
  return () => {
    const scale = barScale(state, resource);
    fill(
      tree,
      table(
        HEADINGS,
        rows.map((row) => cells(state, row, resource, scale)),
      ),
    );
    tree
      .querySelector("tbody")
      .rows[rows.findIndex((row) => row.queue.name === name)]?.classList.add("chosen");
    heading.textContent = `History of ${name}`;
    const { allocated, request, fair_share: fair, deserved } = history.queue;
    const upper = allocated.map((value) => value ?? 0);
    chart.show({
      title: `${RESOURCES[resource]} of queue ${name} over time`,
      history,
      state,
      scale: (value) => scaled(resource, value),
      bands: [
        {
          name: "In use",
          variable: queueVariable(state, name),
          values: allocated,
          upper,
        },
      ],
      lines: [
        { name: "Demand", stroke: "dotted", values: request },
        { name: "Fair share", stroke: "solid", values: fair },
        { name: "Quota", stroke: "dashed", values: deserved },
      ],
    });
  };
}

/** By quota, so that the choice does not flit about as the slider moves. */
function largest(queues) {
  const size = (queue) => (queue.children.length ? -Infinity : queue.deserved.gpu);
  return queues.reduce((best, queue) => (size(queue) > size(best) ? queue : best));
}

function cells(state, { queue, depth }, resource, scale) {
  const mark = !queue.children.length && swatch(queueColour(state, queue.name));
  const name = link({ queue: queue.name }, mark, queue.name);
  name.title = queue.display_name ?? "";
  const figures = ["allocated", "request", "fair_share", "deserved", "limit"];
  return [
    html("span.queue", { style: { paddingLeft: `${Math.min(depth, 8) * 16}px` } }, name),
    shareBar(state, queue, resource, scale),
    ...figures.map((figure) => amount(resource, queue[figure][resource])),
    number(queue.over_quota_weight[resource]),
    [standing(queue, resource), policy(queue, resource)],
  ];
}

function standing(queue, resource) {
  const [use, demand, fair, quota] = [
    queue.allocated,
    queue.request,
    queue.fair_share,
    queue.deserved,
  ].map((each) => each[resource]);
  if (queue.problem) return [tag("bad", "Invalid"), " ", queue.problem];
  return [
    use > Math.max(fair, quota) && quota >= 0 && tag("bad", "Over fair share"),
    use > quota && quota >= 0 && tag("info", `Borrows ${amount(resource, use - quota)}`),
    demand > use && tag("warn", `Waits for ${amount(resource, demand - use)}`),
  ];
}

/** What its QueuePolicy says. */
function policy(
  { paused, policy_problem: problem, models, resources, budget, namespaces },
  resource,
) {
  const line = (...content) => html("p.policy", content);
  const bound = (name, value) => (value == null ? "" : `, ${name} ${amount("gpu", value)}`);
  const model = ([pattern, { allocated, quota, limit }]) =>
    line(`${pattern}: ${number(allocated)} in use${bound("quota", quota)}${bound("limit", limit)}`);
  const other = ([name, { allocated, limit }]) =>
    line(`${name}: ${number(allocated)} in use, limit ${number(limit)}`);
  const spending = () => {
    const { spent, gpu_hours: hours, standing: level, renews_ms: renewsMs } = budget;
    const used = `${number(spent)} of ${number(hours)} GPU-hours`;
    const name = { ok: "Budget", low: "Budget low", spent: "Budget spent" }[level];
    return line(
      tag(BUDGET_TONES[level], name),
      ` ${used}, until ${timestamp(renewsMs).slice(0, 10)}`,
    );
  };
  return [
    paused && tag("warn", "Paused"),
    problem && line(tag("bad", "Invalid policy"), " ", problem),
    resource === "gpu" && [Object.entries(models ?? {}).map(model), budget && spending()],
    Object.entries(resources ?? {}).map(other),
    namespaces && line(`Open to ${namespaces.join(", ") || "no namespace by name"}`),
  ];
}
