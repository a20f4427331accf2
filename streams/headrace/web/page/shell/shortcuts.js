// Keys that work anywhere outside a field. index.html lists them for the user.

import { go } from "../address.js";
import { byId } from "../dom.js";
import { step, toggleLive } from "./dock.js";
import { closePanel } from "./panel.js";
import { VIEWS, viewed } from "./tabs.js";
import { toggleTheme } from "./theme.js";

const dialog = byId("shortcuts");
const focus = (selector) => () => document.querySelector(selector)?.focus();

const ACTIONS = new Map([
  ...[...VIEWS.keys()].map((name, index) => [String(index + 1), () => go(viewed(name))]),
  ["[", () => step("previous")],
  ["]", () => step("next")],
  ["l", toggleLive],
  ["g", focus("#jump")],
  ["/", focus("#view input[type=search]")],
  ["e", focus("#explain")],
  ["m", focus("#view .map")],
  ["t", toggleTheme],
  ["?", () => dialog.showModal()],
  ["escape", closePanel],
]);

addEventListener("keydown", (event) => {
  // Many layouts need AltGr for a bracket, which some systems report as Ctrl and Alt.
  const isChord =
    (event.ctrlKey || event.altKey || event.metaKey) && !event.getModifierState("AltGraph");
  if (isChord || dialog.open) return;
  const isTyping = event.target.matches("input:not([type=range]), select");
  const leave = event.key === "Escape" ? () => event.target.blur() : null;
  const action = isTyping ? leave : ACTIONS.get(event.key.toLowerCase());
  if (action) {
    event.preventDefault();
    action();
  }
});
byId("help").addEventListener("click", () => dialog.showModal());
byId("shortcuts-close").addEventListener("click", () => dialog.close());
