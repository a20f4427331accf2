// Controls that each stand for one parameter of the address.

import { address, go, onMove } from "../address.js";
import { html } from "../dom.js";

const MAX_SEARCH_CHARS = 200;
const FIRST_PAGE = { skip: null, cursor: null };

export function searchField(placeholder) {
  const field = html("input", {
    type: "search",
    placeholder,
    "aria-label": placeholder,
    title: 'Every word must occur. train-1 leaves out train-10, and "train" finds only that name',
    maxlength: MAX_SEARCH_CHARS,
    spellcheck: false,
    oninput: () => go({ q: field.value, ...FIRST_PAGE }, { fleeting: true }),
  });
  return synced(field, () => {
    if (field.value !== (address.q ?? "")) field.value = address.q ?? "";
  });
}

/** The first option is the default, and is left out of the address. */
export function choice(parameter, title, options) {
  const [usual] = Object.keys(options);
  const buttons = Object.entries(options).map(([value, text]) =>
    html(
      "button",
      { value, onclick: () => go({ [parameter]: value === usual ? null : value, ...FIRST_PAGE }) },
      text,
    ),
  );
  return synced(html("div.choice", { role: "group", "aria-label": title }, buttons), () => {
    for (const button of buttons)
      button.ariaPressed = String(button.value === (address[parameter] ?? usual));
  });
}

function synced(element, sync) {
  onMove(sync);
  sync();
  return element;
}
