// Light or dark: the system's choice, until the user makes one.

import { byId } from "../dom.js";

const KEY = "headrace-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

let chosen = remembered((storage) => storage.getItem(KEY));

export function toggleTheme() {
  chosen = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  remembered((storage) => storage.setItem(KEY, chosen));
  apply();
}

/** A browser that blocks cookies blocks this storage too. */
function remembered(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function apply() {
  document.documentElement.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
  // A canvas does not follow the style sheet by itself.
  dispatchEvent(new Event("themechange"));
}

byId("theme").addEventListener("click", toggleTheme);
system.addEventListener("change", apply);
apply();
