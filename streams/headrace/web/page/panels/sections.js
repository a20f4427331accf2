// What both panels are laid out with.

import { html } from "../dom.js";

export const section = (title, ...content) => html("section", html("h3", title), content);

/** Those without a value are left out. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return html(
    "dl.facts",
    known.map(([name, value]) => [html("dt", name), html("dd", [value])]),
  );
}
