// One row of the feed in words, for the feed itself and for the latest few beside the map.

import { address } from "../address.js";
import { html } from "../dom.js";
import { count, sentence } from "../format.js";
import { link, nodeLink, podLinkAsOf, someOf, tag } from "./pieces.js";

const KINDS = {
  bind: ["good", "Bind"],
  evict: ["bad", "Evict"],
  hold: ["info", "Nominate"],
  release: ["plain", "Release"],
  partition: ["info", "Repartition"],
  pending: ["warn", "Pending"],
};
const FEED = { view: "decisions", q: null, only: null };
const EVICTIONS = {
  reclaim: "Reclaim",
  preempt: "Preempt",
  consolidate: "Evict to move",
  evict_for_reservation: "Reservation",
};

export function kindTag({ kind, action, took_effect: tookEffect }) {
  const [tone, name] = KINDS[kind];
  const text = (kind === "evict" && EVICTIONS[action]) || name;
  return tookEffect === false
    ? html("s", { title: "It had no effect" }, tag("plain", text))
    : tag(tone, text);
}

/** Steps that say the same of several pods share a line. */
export function stepLines({ offset, position, steps, step_count: total }, most = steps.length) {
  const shown = steps.slice(0, most);
  const lines = [...Map.groupBy(shown, (step) => `${step.node} ${step.message}`).values()].map(
    (alike) => {
      const names = alike.map(({ pod, node }) => (pod ? podLinkAsOf(offset)(pod) : nodeLink(node)));
      return html(
        "p.step",
        html("span.names", someOf(names)),
        " ",
        html("span.quiet", sentence(alike[0].message)),
      );
    },
  );
  const full = `${offset}.${position}`;
  const inFeed = address.view === "decisions" ? {} : { ...FEED, cursor: full };
  const more = `and ${count(total - shown.length, "more step")}`;
  return [lines, total > shown.length && html("p", link({ ...inFeed, full }, more))];
}
