// The small things that views and panels are made of.

import { go, hrefOf, moment, subject } from "../address.js";
import { queueColour } from "../colours.js";
import { html } from "../dom.js";
import { number, sentence } from "../format.js";

const STAGES = {
  bound: ["good", "Bound"],
  reserved: ["good", "Being bound"],
  pending: ["warn", "Pending"],
  waiting: ["info", "Nominated"],
  terminating: ["bad", "Terminating"],
  foreign: ["plain", "Another scheduler's"],
};

/** A real link, so that it can be copied or opened in a new tab. */
export function link(changes, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return html(
    "a",
    { href: hrefOf(changes), "data-key": JSON.stringify(changes), onclick },
    children,
  );
}

export const podLink = (name) => link(subject("pod", name), name);
export const podLinkAsOf = (offset) => (name) => link(subject("pod", name, offset), name);
export const jobLink = (name) => link(subject("job", name), name);
export const nodeLink = (name) => link(subject("node", name), name);
export const offsetLink = (offset) => link(moment(offset), number(offset));

export const tag = (tone, text) => html(`span.tag.${tone}`, text);
export const stageTag = (stage) => tag(...(STAGES[stage] ?? ["plain", sentence(stage)]));

export const swatch = (colour) => html("span.swatch", { style: { background: colour } });

export function queueName(state, name) {
  return html("span.queue", swatch(queueColour(state, name)), name ?? "Another scheduler");
}

/** An entry of a legend. The mark is an element, or the class of one. */
export const key = (mark, text) =>
  html("li", typeof mark === "string" ? html(`span.swatch.${mark}`) : mark, text);

/** Some of a longer list, with commas between. */
export function someOf(items, total = items.length) {
  const rest = total > items.length && ` and ${number(total - items.length)} more`;
  return [items.map((item, index) => [index > 0 && ", ", item]), rest];
}

/** The first few, and the rest at a click. `title` tells it from the other lists around it. */
export function allOf(title, items, most) {
  const rest = items.slice(most);
  const more = html("summary", `and ${number(rest.length)} more`);
  return [
    someOf(items.slice(0, most)),
    rest.length > 0 && html("details", { "data-key": title }, more, someOf(rest)),
  ];
}

/** For an empty, a waiting or a failed state. Backquotes in the text mark code. */
export function message(title, text = "", ...actions) {
  const words = sentence(text)
    .split("`")
    .map((part, index) => (index % 2 ? html("code", part) : part));
  return html("div.message", html("h2", title), html("p", words), html("p.actions", actions));
}

/** A heading that starts with `#` is that of a column of figures. A row is its cells. */
export function table(headings, rows) {
  const cell = (name, index, content) =>
    html(
      headings[index].startsWith("#") ? `${name}.figure` : name,
      { "data-label": headings[index].replace(/^#/, "") },
      content,
    );
  return html(
    "table",
    html(
      "thead",
      html(
        "tr",
        headings.map((text, index) => cell("th", index, [text.replace(/^#/, "")])),
      ),
    ),
    html(
      "tbody",
      rows.map((row) =>
        html(
          "tr",
          row.map((content, index) => cell("td", index, [content])),
        ),
      ),
    ),
  );
}

export function card(title, tools, ...content) {
  return html("section.card", html("header", html("h2", title), tools), content);
}
