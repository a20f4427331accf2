// Making elements. A string only ever becomes a text node, so the cluster's text stays text.

const SVG = "http://www.w3.org/2000/svg";

let click = null;

export const byId = (id) => document.getElementById(id);

/** `html("a.quiet", {href}, "text")`. The attributes may be left out. */
export function html(selector, ...rest) {
  return build((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return build((tag) => document.createElementNS(SVG, tag), selector, rest);
}

/** Replace the children, and keep the focus on the one that has the same `data-key`.
 *  What the user has opened stays open. */
export function fill(parent, ...children) {
  const withKey = (key) => [...parent.querySelectorAll(`[data-key="${CSS.escape(key)}"]`)];
  const focused = document.activeElement;
  const key = parent.contains(focused) ? focused.dataset.key : undefined;
  const rank = key && withKey(key).indexOf(focused);
  const opened = [...parent.querySelectorAll("details[open]")].map((each) => each.dataset.key);
  parent.replaceChildren(...present(children));
  for (const each of opened.flatMap(withKey)) each.open = true;
  if (key) withKey(key)[rank]?.focus({ preventScroll: true });
}

/** Await it before drawing: a click is lost if its element is replaced while the button is down. */
export const betweenClicks = () => click?.promise;

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...present(rest));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

addEventListener("pointerdown", ({ button, target }) => {
  if (button === 0 && target.closest("a, button, summary")) click ??= Promise.withResolvers();
});
for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
  addEventListener(type, () => {
    // The click itself comes after this event.
    if (click) setTimeout(click.resolve);
    click = null;
  });
}
