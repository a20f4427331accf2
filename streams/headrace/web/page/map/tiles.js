// Where things go in a node's tile, at each size of the map. Boxes are `{x, y, width, height}`.

import { WHOLE_MILLI } from "./use.js";

const MAX_CARDS_SPACED = 16;

/** A tile is at least `width` wide, and grows to fill its row. */
export const SIZES = {
  large: {
    width: 264,
    height: 132,
    gap: 10,
    padding: 10,
    top: 30,
    bottom: 26,
    cardGap: 4,
    radius: 3,
    isLabelled: true,
  },
  medium: {
    width: 104,
    height: 56,
    gap: 6,
    padding: 6,
    top: 22,
    bottom: 6,
    cardGap: 3,
    radius: 1.5,
  },
  small: { width: 10, height: 10, gap: 2, padding: 0, top: 0, bottom: 0, cardGap: 0, radius: 0 },
};

export function sizeFor(zoom, nodes) {
  if (Object.hasOwn(SIZES, zoom)) return SIZES[zoom];
  return nodes <= 36 ? SIZES.large : nodes <= 600 ? SIZES.medium : SIZES.small;
}

/** Large cards lie in two rows and fill from the left. Smaller ones stand, and fill from below. */
export function cardBoxes(size, tile, count) {
  const rows = size.isLabelled && count > 1 ? 2 : 1;
  const columns = Math.ceil(count / rows);
  const gap = count > MAX_CARDS_SPACED ? 0 : size.cardGap;
  const across = (tile.width - 2 * size.padding + gap) / columns;
  const down = (tile.height - size.top - size.bottom + gap) / rows;
  return Array.from({ length: count }, (_, index) => ({
    x: tile.x + size.padding + (index % columns) * across,
    y: tile.y + size.top + Math.floor(index / columns) * down,
    width: across - gap,
    height: down - gap,
  }));
}

/** Each part with its box. A nominated part may still be in use, so it is laid from the far end. */
export function partBoxes(card, box, isLying) {
  const isOverlay = (part) => part.state === "held" && !part.profile;
  const laid = card.parts.reduce((sum, part) => sum + (isOverlay(part) ? 0 : part.milli), 0);
  const whole = Math.max(WHOLE_MILLI, laid);
  let [near, far] = [0, 1];
  return card.parts
    .toSorted((a, b) => isOverlay(a) - isOverlay(b))
    .map((part) => {
      const length = Math.min(part.milli / whole, isOverlay(part) ? far : 1);
      const start = isOverlay(part) ? (far -= length) : (near += length) - length;
      const place = isLying
        ? { x: box.x + start * box.width, width: length * box.width }
        : { y: box.y + (1 - start - length) * box.height, height: length * box.height };
      return { part, box: { ...box, ...place } };
    });
}

export function contains({ x, y, width, height }, point) {
  return point.x >= x && point.x < x + width && point.y >= y && point.y < y + height;
}
