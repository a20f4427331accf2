// What the cluster has given to each queue over the whole log, and how many pods waited.

import { html } from "../dom.js";
import { RESOURCES, scaled } from "../format.js";
import { stacked } from "../parts/bands.js";
import { Chart } from "../parts/chart.js";
import { choice } from "../parts/fields.js";
import { card } from "../parts/pieces.js";
import { get } from "../requests.js";

const allocation = new Chart();
const backlog = new Chart();

export const title = "Allocation";
export const followsIndex = true;
export const element = html(
  "div.stack.allocation",
  card("Allocation by queue", choice("resource", "Resource", RESOURCES), allocation.element),
  card("Pods pending", html("span.quiet", "Click a chart to go to that moment"), backlog.element),
);

export async function load({ resource = "gpu" }, state, signal) {
  const history = await get("history", { resource }, signal);
  return () => {
    allocation.show({
      title: `${RESOURCES[resource]} allocated to each queue over time`,
      history,
      state,
      scale: (value) => scaled(resource, value),
      bands: stacked(history),
      lines: [
        { name: "Demand", stroke: "dotted", values: history.request },
        { name: "Capacity", stroke: "dashed", values: history.capacity },
      ],
    });
    const values = history.pending;
    backlog.show({
      title: "Pods pending over time",
      history,
      state,
      bands: [
        {
          name: "Pods pending",
          colour: "var(--queue-other)",
          values,
          lower: values.map(() => 0),
          upper: values,
        },
      ],
    });
  };
}
