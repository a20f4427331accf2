// The views, and the tabs that choose among them.

import { address } from "../address.js";
import { byId, fill } from "../dom.js";
import { link } from "../parts/pieces.js";
import * as allocation from "../views/allocation.js";
import * as cluster from "../views/cluster.js";
import * as decisions from "../views/decisions.js";
import * as pending from "../views/pending.js";
import * as queues from "../views/queues.js";

/** Each has a `title`, an `element`, and a `load` that returns the function that renders it. */
export const VIEWS = new Map(Object.entries({ cluster, queues, allocation, pending, decisions }));

export const currentView = () => VIEWS.get(address.view) ?? cluster;

/** The changes that go to a view, and leave the last one's filters behind. */
export function viewed(name) {
  const filters = ["q", "only", "reason", "kind", "skip", "cursor"].map((filter) => [filter, null]);
  return { ...Object.fromEntries(filters), view: name === "cluster" ? null : name };
}

export function showTabs() {
  const tabs = [...VIEWS].map(([name, view]) => {
    const tab = link(viewed(name), view.title);
    if (view === currentView()) tab.ariaCurrent = "page";
    return tab;
  });
  fill(byId("tabs"), tabs);
  document.title = `${currentView().title} · Headrace`;
}
