// Where each node's tile lies on the sheet. On all but the large map, like nodes stand together.

import { SIZES } from "./tiles.js";

export const MARGIN = 12;
const HEADING_HEIGHT = 24;
const GROUP_GAP = 6;

export function kindOf({ cards, model, dialect }) {
  return cards.length
    ? [`${cards.length} × ${model ?? "GPU"}`, dialect].filter(Boolean).join(" · ")
    : "";
}

export class Layout {
  /** Each has a `node`, its `row` and its box. They are in reading order. */
  tiles = [];
  /** Each has a `kind`, its `nodes` and a `y`. */
  headings = [];
  #rows = [];

  constructor(nodes, size, sheetWidth) {
    const { width, height, gap, padding } = size;
    const room = sheetWidth - 2 * MARGIN + gap;
    const columns = Math.max(1, Math.floor(room / (width + gap)));
    const across = padding ? room / columns : width + gap;
    const isGrouped = size !== SIZES.large;
    let y = isGrouped ? GROUP_GAP : MARGIN;
    for (const [kind, alike] of isGrouped ? Map.groupBy(nodes, kindOf) : [["", nodes]]) {
      if (isGrouped)
        this.headings.push({ kind, nodes: alike, y: (y += HEADING_HEIGHT) - HEADING_HEIGHT / 2 });
      for (let start = 0; start < alike.length; start += columns, y += height + gap) {
        const row = alike.slice(start, start + columns).map((node, column) => ({
          node,
          row: this.#rows.length,
          x: MARGIN + column * across,
          y,
          width: across - gap,
          height,
        }));
        this.#rows.push(row);
        this.tiles.push(...row);
      }
      if (isGrouped) y += GROUP_GAP;
    }
    this.height = y - gap + MARGIN;
    this.gap = gap;
  }

  between(top, bottom) {
    return this.#rows
      .filter(([{ y, height }]) => y + height + this.gap > top && y <= bottom)
      .flat();
  }

  at({ x, y }) {
    return this.between(y, y).find((tile) => x >= tile.x && x < tile.x + tile.width + this.gap);
  }

  /** So many tiles on in reading order, and so many rows down. It stops at the edges. */
  moved(tile, places, rows) {
    const within = (list, index) => list[Math.max(0, Math.min(list.length - 1, index))];
    if (places) return within(this.tiles, this.tiles.indexOf(tile) + places);
    return within(this.#rows, tile.row + rows).findLast((each) => each.x <= tile.x);
  }
}
