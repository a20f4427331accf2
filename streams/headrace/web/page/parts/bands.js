// Stepped shapes, since a figure holds from one sample until the next.

import { OTHER, variableOf } from "../colours.js";

// What is left of a sum of fractions after its parts are taken away.
const DUST = 1e-6;

/** The queues of a history, one on another, and on top all that it does not name. */
export function stacked(history) {
  let lower = history.offset.map(() => 0);
  const band = (name, variable, values) => {
    const made = {
      name,
      colour: `var(${variable})`,
      values,
      lower,
      upper: lower.map((base, at) => base + values[at]),
    };
    lower = made.upper;
    return made;
  };
  const bands = history.queues.map((queue) =>
    band(queue.name, variableOf(queue.colour), queue.allocated),
  );
  const rest = history.allocated.map((all, at) => Math.max(0, all - lower[at]));
  return rest.some((value) => value > DUST) ? [...bands, band("Other queues", OTHER, rest)] : bands;
}

/** A null leaves a gap. Of the samples of one instant only the last counts, or each would be a spike. */
export function linePath(xs, end, values, y) {
  const lasting = [...xs.keys()].filter((at) => xs[at + 1] !== xs[at]);
  const steps = lasting.map((at, index) => {
    const start = values[lasting[index - 1]] == null ? `M${xs[at]},` : "V";
    return values[at] == null ? "" : `${start}${y(values[at])}H${xs[at + 1] ?? end}`;
  });
  return steps.join("");
}

export function bandPath(xs, end, lower, upper, y) {
  const back = lower.map((value, at) => `V${y(value)}H${xs[at]}`).reverse();
  return xs.length ? `${linePath(xs, end, upper, y)}${back.join("")}Z` : "";
}
