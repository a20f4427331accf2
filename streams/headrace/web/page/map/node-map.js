// The scrolling map. Only the rows in sight are painted, however many nodes there are.

import { go, subject } from "../address.js";
import { html } from "../dom.js";
import { count, number, sentence } from "../format.js";
import { queueName } from "../parts/pieces.js";
import { hideTip, showTip } from "../parts/tip.js";
import { Painter } from "./painter.js";
import { cardBoxes, contains, partBoxes, sizeFor } from "./tiles.js";

const MARGIN = 12;
const STATES = { used: "", leaving: ", leaving", held: ", held for it", free: ", free" };

export class NodeMap {
  #canvas = html("canvas");
  #sheet = html("div.sheet", this.#canvas);
  #spoken = html("span.spoken", { role: "status" });
  #nodes = [];
  #cards = [];
  #cursor = 0;
  #view = null;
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
    new ResizeObserver(() => this.#paint()).observe(this.element);
    addEventListener("themechange", () => this.#paint());
  }

  show({ nodes, cards }, state, { zoom, queue, node }) {
    const isNewlyOpened = node && node !== this.#view?.opened;
    const name = isNewlyOpened ? node : this.#nodes[this.#cursor]?.name;
    [this.#nodes, this.#cards] = [nodes, cards];
    this.#cursor = Math.max(0, nodes.findIndex((each) => each.name === name));
    this.#view = { state, size: sizeFor(zoom, nodes.length), picked: queue ? subtree(state, queue) : null, opened: node };
    this.element.hidden = !nodes.length;
    this.#paint();
    if (isNewlyOpened && nodes[this.#cursor]?.name === node) this.#reveal();
  }

  #grid() {
    const { width, height, gap, padding } = this.#view.size;
    const room = this.element.clientWidth - 2 * MARGIN + gap;
    const columns = Math.max(1, Math.floor(room / (width + gap)));
    return { columns, across: padding ? room / columns : width + gap, down: height + gap };
  }

  #tile(index, { columns, across, down } = this.#grid()) {
    const { height, gap } = this.#view.size;
    return { x: MARGIN + (index % columns) * across, y: MARGIN + Math.floor(index / columns) * down, width: across - gap, height };
  }

  #cardsOf(node) {
    return node.cards.map((index) => this.#cards[index]);
  }

  #paint() {
    if (!this.#view || !this.element.clientWidth) return;
    const { size, state, picked, opened } = this.#view;
    const rows = Math.ceil(this.#nodes.length / this.#grid().columns);
    this.#sheet.style.height = `${rows * this.#grid().down - size.gap + 2 * MARGIN}px`;
    const [grid, { clientWidth: width, scrollTop: top }] = [this.#grid(), this.element];
    const height = Math.min(this.element.clientHeight, this.#sheet.offsetHeight);
    Object.assign(this.#canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(this.#canvas.style, { width: `${width}px`, height: `${height}px` });
    const context = this.#canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(0, -Math.round(top));
    const painter = new Painter(context, size, state, picked);
    const first = Math.max(0, Math.floor((top - MARGIN) / grid.down)) * grid.columns;
    const stop = Math.min(this.#nodes.length, Math.ceil((top + height) / grid.down) * grid.columns);
    for (let index = first; index < stop; index++) {
      painter.node(this.#nodes[index], this.#cardsOf(this.#nodes[index]), this.#tile(index, grid));
    }
    const open = this.#nodes.findIndex((node) => node.name === opened);
    if (open >= 0) painter.ring(this.#tile(open), "--ink");
    if (this.element.matches(":focus-visible")) painter.ring(this.#tile(this.#cursor), "--accent");
  }

  /** The node under the pointer, and the part of a card if the map is large enough to aim at one. */
  #hit({ clientX, clientY }) {
    const sheet = this.#sheet.getBoundingClientRect();
    const point = { x: clientX - sheet.left, y: clientY - sheet.top };
    const [{ columns, across, down }, { size }] = [this.#grid(), this.#view];
    const column = Math.floor((point.x - MARGIN) / across);
    const index = Math.floor((point.y - MARGIN) / down) * columns + column;
    const node = column >= 0 && column < columns ? this.#nodes[index] : undefined;
    if (!node || !size.isLabelled) return { index, node };
    const cards = this.#cardsOf(node);
    const parts = cardBoxes(size, this.#tile(index), cards.length).flatMap((box, at) => partBoxes(cards[at], box, true));
    return { index, node, part: parts.find(({ box }) => contains(box, point))?.part };
  }

  #point(event) {
    const { node, part } = this.#hit(event);
    this.element.style.cursor = node ? "pointer" : "";
    if (!node) return hideTip();
    if (!part) return showTip(event, html("strong", node.name), html("p", this.#describe(node)));
    const size = part.profile ?? `${number(part.milli / 1000)} GPU`;
    const owner = part.state !== "free" && html("p", queueName(this.#view.state, part.queue));
    showTip(event, html("strong", part.pod ?? node.name), html("p", size + STATES[part.state]), owner);
  }

  #click(event) {
    const { index, node, part } = this.#hit(event);
    if (!node) return;
    this.#cursor = index;
    go(part?.pod ? subject("pod", part.pod) : subject("node", node.name));
  }

  #press(event) {
    const [{ columns, down }, all] = [this.#grid(), this.#nodes.length];
    const page = columns * Math.max(1, Math.floor(this.element.clientHeight / down));
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, PageUp: -page, PageDown: page, Home: -all, End: all };
    if (event.key === "Enter") return go(subject("node", this.#nodes[this.#cursor].name));
    if (!Object.hasOwn(moves, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#cursor = Math.max(0, Math.min(all - 1, this.#cursor + moves[event.key]));
    this.#reveal();
    this.#announce();
    const [{ left, top }, tile] = [this.#sheet.getBoundingClientRect(), this.#tile(this.#cursor)];
    // The smallest tiles have no names on them.
    if (!this.#view.size.padding) showTip({ clientX: left + tile.x, clientY: top + tile.y }, this.#spoken.textContent);
  }

  #reveal() {
    const [{ y, height }, { scrollTop, clientHeight }] = [this.#tile(this.#cursor), this.element];
    this.element.scrollTop = Math.min(y - MARGIN, Math.max(scrollTop, y + height + MARGIN - clientHeight));
  }

  #announce() {
    const node = this.#nodes[this.#cursor];
    this.#spoken.textContent = `${node.name}: ${this.#describe(node)}`;
    this.#paint();
  }

  #describe(node) {
    const parts = this.#cardsOf(node).flatMap((card) => card.parts);
    const used = parts.reduce((sum, part) => sum + (["used", "leaving"].includes(part.state) ? part.milli : 0), 0);
    const gpus = node.cards.length ? `${number(used / 1000)} of ${count(node.cards.length, "GPU")} in use` : "No GPUs";
    return [node.fault && sentence(node.fault), gpus, node.model, node.dialect].filter(Boolean).join(" · ");
  }
}

function subtree(state, name) {
  const names = new Set([name]);
  for (const each of names) state.queues.find((queue) => queue.name === each)?.children.forEach((child) => names.add(child));
  return names;
}
