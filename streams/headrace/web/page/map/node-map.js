// The scrolling map. Only the rows in sight are painted, however many nodes there are.

import { go, subject } from "../address.js";
import { html } from "../dom.js";
import { count, number, sentence } from "../format.js";
import { queueName } from "../parts/pieces.js";
import { hideTip, showTip } from "../parts/tip.js";
import { Layout, MARGIN } from "./layout.js";
import { Names } from "./names.js";
import { Painter } from "./painter.js";
import { SIZES, cardBoxes, contains, partBoxes, sizeFor } from "./tiles.js";
import { bareName, gpusIn, usedParts } from "./use.js";

const STATES = { used: "", leaving: ", leaving", held: ", nominated", free: ", free" };

export class NodeMap {
  #canvas = html("canvas");
  #sheet = html("div.sheet", this.#canvas);
  #spoken = html("span.spoken", { role: "status" });
  #view = null;
  #layout = null;
  #cursorName = null;
  element = html(
    "div.map",
    {
      tabindex: 0,
      role: "application",
      "aria-label": "Map of nodes. Arrows choose a node, and Enter opens it.",
      onscroll: () => this.#paint(),
      onfocus: () => this.#announce(),
      onblur: () => {
        hideTip();
        this.#paint();
      },
      onkeydown: (event) => this.#press(event),
      onpointermove: (event) => this.#point(event),
      onpointerleave: hideTip,
      onclick: (event) => this.#click(event),
    },
    this.#sheet,
    this.#spoken,
  );

  constructor() {
    new ResizeObserver(() => {
      this.#arrange();
      const opened = this.#view && this.#tileOf(this.#view.opened);
      if (opened) this.#moveTo(opened);
    }).observe(this.element);
    addEventListener("themechange", () => this.#paint());
  }

  show({ nodes, cards }, state, { zoom, queue, node: opened }) {
    const isNewlyOpened =
      opened !== this.#view?.opened && nodes.some((node) => node.name === opened);
    this.#view = {
      nodes: nodes.map((node) => ({ ...node, cards: node.cards.map((index) => cards[index]) })),
      size: sizeFor(zoom, nodes.length),
      picked: queue ? subtree(state, queue) : null,
      names: {
        nodes: new Names(nodes.map((node) => node.name)),
        pods: new Names(cards.flatMap((card) => card.parts.map(bareName).filter(Boolean))),
      },
      state,
      opened,
    };
    this.element.hidden = !nodes.length;
    this.#arrange();
    if (isNewlyOpened) this.#moveTo(this.#tileOf(opened));
  }

  #tileOf(name) {
    return this.#layout.tiles.find((tile) => tile.node.name === name);
  }

  get #cursor() {
    return this.#tileOf(this.#cursorName) ?? this.#layout.tiles[0];
  }

  #arrange() {
    if (!this.#view) return;
    this.#layout = new Layout(this.#view.nodes, this.#view.size, this.element.clientWidth);
    // Out of sight it has no width, and so would be one column.
    if (this.element.clientWidth) this.#sheet.style.height = `${this.#layout.height}px`;
    this.#paint();
  }

  #paint() {
    const { clientWidth: width, clientHeight, scrollTop: top } = this.element;
    if (!this.#view || !width) return;
    const [{ size, state, picked, names, opened }, layout] = [this.#view, this.#layout];
    const height = Math.min(clientHeight, layout.height);
    Object.assign(this.#canvas, {
      width: width * devicePixelRatio,
      height: height * devicePixelRatio,
    });
    Object.assign(this.#canvas.style, { width: `${width}px`, height: `${height}px` });
    const context = this.#canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(0, -Math.round(top));
    const painter = new Painter(context, size, state, picked, names);
    for (const heading of layout.headings) {
      if (heading.y > top - MARGIN && heading.y < top + height + MARGIN)
        painter.heading(heading, MARGIN, width - 2 * MARGIN);
    }
    for (const tile of layout.between(top, top + height)) {
      painter.tile(tile);
      if (tile.node.name === opened) painter.ring(tile, "--ink");
    }
    if (this.element.matches(":focus-visible")) painter.ring(this.#cursor, "--accent");
  }

  /** The node under the pointer, and the part of a card if the map is large enough to aim at one. */
  #hit({ clientX, clientY }) {
    const sheet = this.#sheet.getBoundingClientRect();
    const point = { x: clientX - sheet.left, y: clientY - sheet.top };
    const [tile, { size }] = [this.#layout.at(point), this.#view];
    if (!tile || !size.isLabelled) return { node: tile?.node };
    const { cards } = tile.node;
    const parts = cardBoxes(size, tile, cards.length).flatMap((box, at) =>
      partBoxes(cards[at], box, true),
    );
    const [part, next] = parts.filter(({ box }) => contains(box, point)).map((each) => each.part);
    return { node: tile.node, part, next };
  }

  #point(event) {
    const { node, part, next } = this.#hit(event);
    this.element.style.cursor = node ? "pointer" : "";
    if (!node) return hideTip();
    if (!part) return showTip(event, html("strong", node.name), html("p", describe(node)));
    const size = part.profile ?? `${number(gpusIn([part]))} GPU`;
    const owner = part.state !== "free" && html("p", queueName(this.#view.state, part.queue));
    showTip(
      event,
      html("strong", part.pod ?? node.name),
      html("p", size + (part.state === "free" && node.fault ? "" : STATES[part.state])),
      owner,
      next?.pod && html("p", `Then held for ${next.pod}`),
    );
  }

  #click(event) {
    const { node, part } = this.#hit(event);
    if (!node) return;
    this.#cursorName = node.name;
    go(part?.pod ? subject("pod", part.pod) : subject("node", node.name));
  }

  #press(event) {
    const page = Math.ceil(
      this.element.clientHeight / (this.#view.size.height + this.#view.size.gap),
    );
    const move = new Map([
      ["ArrowLeft", [-1, 0]],
      ["ArrowRight", [1, 0]],
      ["ArrowUp", [0, -1]],
      ["ArrowDown", [0, 1]],
      ["PageUp", [0, -page]],
      ["PageDown", [0, page]],
      ["Home", [-Infinity, 0]],
      ["End", [Infinity, 0]],
    ]).get(event.key);
    if (event.key === "Enter") return go(subject("node", this.#cursor.node.name));
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#moveTo(this.#layout.moved(this.#cursor, ...move));
    this.#announce();
    // The smallest tiles have no names on them.
    if (this.#view.size === SIZES.small) {
      const [{ left, top }, { x, y }] = [this.#sheet.getBoundingClientRect(), this.#cursor];
      showTip({ clientX: left + x, clientY: top + y }, this.#spoken.textContent);
    }
  }

  #moveTo({ node, row, y, height }) {
    const { scrollTop, clientHeight } = this.element;
    this.#cursorName = node.name;
    this.element.scrollTop =
      row && Math.min(y - MARGIN, Math.max(scrollTop, y + height + MARGIN - clientHeight));
  }

  #announce() {
    const { node } = this.#cursor;
    this.#spoken.textContent = `${node.name}: ${describe(node)}`;
    this.#paint();
  }
}

function describe({ cards, fault, model, dialect, reservation }) {
  const gpus = cards.length
    ? `${number(gpusIn(usedParts(cards)))} of ${count(cards.length, "GPU")} in use`
    : "No GPUs";
  const held = gpusIn(cards.flatMap(({ parts }) => parts.filter((part) => part.state === "held")));
  const promised = [held && `${number(held)} held`, reservation && `reserved by ${reservation}`];
  return [fault && sentence(fault), gpus, ...promised, model, dialect].filter(Boolean).join(" · ");
}

function subtree(state, name) {
  const names = new Set([name]);
  for (const each of names)
    state.queues
      .find((queue) => queue.name === each)
      ?.children.forEach((child) => names.add(child));
  return names;
}
