// The choice of a node pool. Each has a history of its own, so nothing but the view carries over.

import { address, go } from "../address.js";
import { byId, fill, html } from "../dom.js";

const menu = byId("pool");

/** The changes that go to the end of a pool's history. */
export function inPool(pool) {
  const rest = Object.keys(address).filter((name) => name !== "view");
  return { ...Object.fromEntries(rest.map((name) => [name, null])), pool };
}

export const otherPools = () =>
  [...menu.options].map((option) => option.value).filter((name) => name !== menu.value);

export function showPools(pools) {
  menu.hidden = pools.length < 2;
  if (String(pools) !== String([...menu.options].map((option) => option.value)))
    fill(
      menu,
      pools.map((name) => html("option", { value: name }, `Pool ${name}`)),
    );
  if (menu.value !== (address.pool ?? pools[0])) menu.value = address.pool ?? pools[0];
}

menu.addEventListener("change", () => go(inPool(menu.value)));
