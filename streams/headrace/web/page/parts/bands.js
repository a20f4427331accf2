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
      variable,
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

/** For the slider's track, whose scale is of offsets. */
export function bandPath(xs, lower, upper, y) {
  const forth = upper.map((value, at) => `V${y(value)}H${xs[at + 1] ?? xs[at]}`);
  const back = lower.map((value, at) => `V${y(value)}H${xs[at]}`).reverse();
  return xs.length ? `M${xs[0]},${y(lower[0])}${forth.join("")}${back.join("")}Z` : "";
}
