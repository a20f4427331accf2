// The row of totals above every view.

import { byId, fill, html } from "../dom.js";
import { amount, count, number, percent } from "../format.js";
import { tag } from "../parts/pieces.js";

export function showSummary(state) {
  const pods = (...stages) => stages.reduce((sum, stage) => sum + (state.pods[stage] ?? 0), 0);
  const used = (title, resource) => {
    const [part, whole] = [state.allocated[resource], state.capacity[resource]];
    const closed = whole - state.schedulable[resource];
    return figure(title, amount(resource, part), [
      `of ${amount(resource, whole)} · ${percent(part, whole)}`,
      resource === "gpu" &&
        closed > 0 && [" ", tag("warn", `${amount(resource, closed)} unschedulable`)],
    ]);
  };
  const faulty = state.faulty_nodes
    ? tag("warn", `${number(state.faulty_nodes)} with faults`)
    : `pool ${state.pool}`;
  const leaving = pods("terminating") ? `and ${number(pods("terminating"))} leaving` : "";
  const wanted = state.request.gpu - state.allocated.gpu;
  const unmet = wanted > 0 && `for ${count(wanted, "GPU")}`;
  const nominated = pods("waiting") && `${number(pods("waiting"))} more nominated`;
  fill(
    byId("summary"),
    used("GPUs allocated", "gpu"),
    used("CPU cores", "cpu"),
    figure("Nodes", number(state.nodes), state.current ? faulty : tag("warn", "may be incomplete")),
    figure("Pods placed", number(pods("bound", "reserved")), leaving),
    figure("Pods pending", number(pods("pending")), [unmet, nominated].filter(Boolean).join(" · ")),
  );
}

function figure(title, value, note) {
  return html("div", html("dt", title), html("dd", html("strong", value), " ", html("span", note)));
}
