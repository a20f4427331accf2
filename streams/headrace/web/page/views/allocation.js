// What the cluster has given to each queue over the whole log, and how many pods waited.

import { moment } from "../address.js";
import { OTHER, variableOf } from "../colours.js";
import { fill, html } from "../dom.js";
import { RESOURCES, number, percent, scaled, timestamp } from "../format.js";
import { stacked } from "../parts/bands.js";
import { Chart } from "../parts/chart.js";
import { choice } from "../parts/fields.js";
import { card, link, swatch, table } from "../parts/pieces.js";
import { get } from "../requests.js";

const HOURS = { gpu: "GPU-hours", cpu: "Core-hours", memory: "GiB-hours" };

const allocation = new Chart();
const backlog = new Chart();
const totals = html("div.scroll.totals");
const peak = html("span.quiet.peak");

export const title = "Allocation";
export const followsIndex = true;
export const element = html(
  "div.stack.allocation",
  card(
    "Allocation by queue",
    [
      html("span.quiet", "Click a chart to go to that moment"),
      choice("resource", "Resource", RESOURCES),
    ],
    html("div.beside", allocation.element, totals),
  ),
  card("Pods pending", peak, backlog.element),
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
    fill(totals, totalsTable(history.totals, resource));
    const values = history.pending;
    const most = Math.max(0, ...values);
    const at = values.indexOf(most);
    const when = most > 0 && link(moment(history.offset[at]), timestamp(history.time_ms[at]));
    fill(peak, `Peak: ${number(most)}`, when && [", near ", when]);
    backlog.show({
      title: "Pods pending over time",
      history,
      state,
      figure: "Peak",
      bands: [{ name: "Pods pending", variable: OTHER, values, upper: values }],
    });
  };
}

function totalsTable(queues, resource) {
  const all = queues.reduce((sum, queue) => sum + queue.hours, 0);
  const row = (name, hours) => [name, number(scaled(resource, hours)), percent(hours, all)];
  const named = ({ name, colour }) =>
    html("span.queue", swatch(`var(${variableOf(colour)})`), name);
  return table(
    ["Whole log", `#${HOURS[resource]}`, "#Part"],
    [row(html("b", "All queues"), all), ...queues.map((queue) => row(named(queue), queue.hours))],
  );
}
