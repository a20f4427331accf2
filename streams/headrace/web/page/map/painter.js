// Painting nodes' tiles on a canvas.

import { queueVariable } from "../colours.js";
import { count, percent } from "../format.js";
import { kindOf } from "./layout.js";
import { Names } from "./names.js";
import { Palette } from "./palette.js";
import { SIZES, cardBoxes, partBoxes } from "./tiles.js";
import { WHOLE_MILLI, asOneCard, bareName, gpusIn, usedParts } from "./use.js";

const DIMMED = 0.15;
const MIN_LABEL_WIDTH = 24;
const MIN_NAME_WIDTH = 46;
const HATCH_SPACING = 5;

export class Painter {
  #palette = new Palette();
  #context;
  #size;
  #state;
  #picked;
  #names;
  #plain = new Names([]);

  /** `picked` is the set of queues that stand out, or null for all. */
  constructor(context, size, state, picked, names) {
    this.#names = names;
    [this.#context, this.#size, this.#state, this.#picked] = [context, size, state, picked];
    context.textBaseline = "middle";
  }

  heading({ kind, nodes, y }, x, room) {
    const [palette, cards] = [this.#palette, nodes.flatMap((node) => node.cards)];
    const use = cards.length ? ` · ${percent(gpusIn(usedParts(cards)), cards.length)} in use` : "";
    const taken =
      this.#text(kind || "No GPUs", x, y, room, palette.font(12, 600), palette.of("--ink")) + 10;
    this.#text(
      count(nodes.length, "node") + use,
      x + taken,
      y,
      room - taken,
      palette.font(12),
      palette.of("--quiet"),
    );
  }

  tile(tile) {
    const { cards, fault } = tile.node;
    if (this.#size === SIZES.small) {
      this.#card(asOneCard(cards), tile);
      if (fault) this.#outline(tile, "--bad", 2);
    } else {
      this.#frame(tile);
      cardBoxes(this.#size, tile, cards.length).forEach((box, index) =>
        this.#card(cards[index], box),
      );
    }
  }

  ring({ x, y, width, height }, variable) {
    this.#outline(
      { x: x - 2, y: y - 2, width: width + 4, height: height + 4 },
      variable,
      2,
      this.#size.radius * 2.5,
    );
  }

  #frame(tile) {
    const { node } = tile;
    const { padding, isLabelled, radius, top } = this.#size;
    const tone = node.fault ? "--bad" : node.reservation && "--accent";
    this.#fill(tile, "--tile", radius * 2);
    this.#outline(tile, tone ?? "--line", 1, radius * 2);
    const [left, y, room] = [tile.x + padding, tile.y + top / 2 + 1, tile.width - 2 * padding];
    const font = isLabelled ? this.#palette.font(13, 600) : this.#palette.font(11, 500);
    const ink = this.#palette.of("--ink");
    const taken = this.#text(node.name, left, y, room, font, ink, "left", this.#names.nodes) + 12;
    if (!isLabelled) return;
    const [small, quiet] = [this.#palette.font(11), this.#palette.of("--quiet")];
    this.#text(
      node.fault ?? (node.reservation ? "reserved" : kindOf(node)),
      left + room,
      y,
      room - taken,
      small,
      tone ? this.#palette.of(tone) : quiet,
      "right",
    );
    if (!node.cards.length)
      this.#text(
        "No GPUs",
        left + room / 2,
        tile.y + tile.height / 2,
        room,
        small,
        quiet,
        "center",
      );
    const [base, half] = [tile.y + tile.height - 13, (room + 12) / 2];
    [
      ["CPU", node.cpu],
      ["Mem", node.memory],
    ].forEach(([name, used], index) => {
      const bar = { x: left + index * half + 32, y: base - 2, width: half - 44, height: 4 };
      this.#text(name, left + index * half, base, 32, this.#palette.font(10), quiet);
      this.#fill(bar, "--free", 2);
      this.#fill({ ...bar, width: (bar.width * Math.min(100, used)) / 100 }, "--queue-other", 2);
    });
  }

  #card(card, box) {
    const { radius, isLabelled } = this.#size;
    const isCut = card.parts.some((part) => part.state === "free");
    this.#fill(box, "--free", radius);
    const seam = card.parts.length > 1 || isCut ? radius / 3 : 0;
    if (card.fault) this.#hatch(box, "--bad");
    const boxes = partBoxes(card, box, isLabelled);
    const taken = boxes.filter(({ part }) => part.state === "used" || part.state === "leaving");
    for (const { part, box: whole } of boxes) {
      if (card.fault && part.state === "free") continue;
      const shorter = (length) => Math.max(1, length - seam);
      // A pod that is still on the card keeps its name there.
      const isOver = ({ box: { x, width } }) =>
        Math.min(x + width, whole.x + whole.width) - Math.max(x, whole.x) > 1;
      this.#part(
        part,
        isLabelled
          ? { ...whole, width: shorter(whole.width) }
          : { ...whole, height: shorter(whole.height) },
        isLabelled && !(part.state === "held" && taken.some(isOver)),
      );
    }
    if (card.fault) this.#outline(box, "--bad", isLabelled ? 2 : 1, radius);
    if (card.cutting) {
      this.#context.setLineDash([4, 3]);
      this.#outline(box, "--ink", 1.5, radius);
      this.#context.setLineDash([]);
    }
  }

  #part(part, box, hasLabel) {
    const [context, { radius, isLabelled }] = [this.#context, this.#size];
    const variable = queueVariable(this.#state, part.queue);
    const alpha =
      this.#picked && part.state !== "free" && !this.#picked.has(part.queue) ? DIMMED : 1;
    context.globalAlpha = part.state === "leaving" ? alpha * 0.3 : alpha;
    if (part.state === "free") {
      this.#fill(box, "--slice", radius);
      this.#outline(box, "--slice-edge", 1, radius);
    } else if (part.state !== "held") this.#fill(box, variable, radius);
    context.globalAlpha = alpha;
    if (part.state === "held") this.#outline(box, variable, isLabelled ? 3 : 1.5, radius);
    context.globalAlpha = alpha * 0.45;
    if (part.state === "leaving") this.#hatch(box, variable);
    context.globalAlpha = 1;
    if (hasLabel && alpha === 1) this.#label(part, box, variable);
  }

  #label(part, box, variable) {
    if (box.width < MIN_LABEL_WIDTH) return;
    const palette = this.#palette;
    const ink =
      part.state === "used"
        ? palette.inkOn(palette.of(variable))
        : palette.of(part.state === "free" ? "--quiet" : "--ink");
    const profile = box.width < MIN_NAME_WIDTH ? part.profile?.split(".")[0] : part.profile;
    const size = profile ?? (part.milli < WHOLE_MILLI && percent(part.milli, WHOLE_MILLI));
    const name = box.width >= MIN_NAME_WIDTH && bareName(part);
    const note = (name && { leaving: "leaving", held: "next" }[part.state]) || size;
    const lines = [name, note].filter(Boolean);
    lines.forEach((line, index) => {
      const y = box.y + box.height / 2 + (index - (lines.length - 1) / 2) * 13 + 0.5;
      this.#text(
        line,
        box.x + box.width / 2,
        y,
        box.width - 5,
        line === note ? palette.font(10) : palette.font(11, 500),
        ink,
        "center",
        line === name ? this.#names.pods : this.#plain,
      );
    });
  }

  /** It is shortened if it must be, as one among `names`. Returns its width. */
  #text(text, x, y, room, font, colour, align = "left", names = this.#plain) {
    const context = Object.assign(this.#context, { font, fillStyle: colour, textAlign: align });
    const widthOf = (form) => context.measureText(form).width;
    const shown = names.fit(text, room, widthOf);
    context.fillText(shown, x, y);
    return widthOf(shown);
  }

  #fill({ x, y, width, height }, variable, radius) {
    const context = this.#context;
    context.fillStyle = this.#palette.of(variable);
    // On whole pixels, or the smallest map would be a blur.
    const [left, top] = [Math.round(x), Math.round(y)];
    const edges = [left, top, Math.round(x + width) - left, Math.round(y + height) - top];
    if (!radius) return context.fillRect(...edges);
    context.beginPath();
    context.roundRect(...edges, radius);
    context.fill();
  }

  #outline({ x, y, width, height }, variable, thickness = 1, radius = 0) {
    const context = Object.assign(this.#context, {
      strokeStyle: this.#palette.of(variable),
      lineWidth: thickness,
    });
    const [left, top] = [Math.round(x), Math.round(y)];
    context.beginPath();
    context.roundRect(
      left + thickness / 2,
      top + thickness / 2,
      Math.round(x + width) - left - thickness,
      Math.round(y + height) - top - thickness,
      radius,
    );
    context.stroke();
  }

  #hatch({ x, y, width, height }, variable) {
    const context = Object.assign(this.#context, {
      strokeStyle: this.#palette.of(variable),
      lineWidth: 1.2,
    });
    context.save();
    context.beginPath();
    context.rect(x, y, width, height);
    context.clip();
    context.beginPath();
    for (let start = -height; start < width; start += HATCH_SPACING) {
      context.moveTo(x + start, y + height);
      context.lineTo(x + start + height, y);
    }
    context.stroke();
    context.restore();
  }
}
