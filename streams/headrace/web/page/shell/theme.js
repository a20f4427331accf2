// Light or dark: the system's choice, until the user makes one.

import { byId } from "../dom.js";

const KEY = "headrace-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export function toggleTheme() {
  localStorage.setItem(KEY, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  apply();
}

function apply() {
  document.documentElement.dataset.theme =
    localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");
  // A canvas does not follow the style sheet by itself.
  dispatchEvent(new Event("themechange"));
}

byId("theme").addEventListener("click", toggleTheme);
system.addEventListener("change", apply);
apply();
