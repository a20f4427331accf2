// How much of some cards is in use.

export const WHOLE_MILLI = 1000;

export const usedParts = (cards) =>
  cards
    .flatMap((card) => card.parts)
    .filter((part) => part.state === "used" || part.state === "leaving");

export const gpusIn = (parts) => parts.reduce((sum, part) => sum + part.milli, 0) / WHOLE_MILLI;

export const isIdle = (card) => !card.fault && card.parts.every((part) => part.state === "free");

/** A whole node as one card with a part for each queue, for where single cards would be specks. */
export function asOneCard(cards) {
  const byQueue = [...Map.groupBy(usedParts(cards), (part) => part.queue)].sort(([a], [b]) =>
    a < b ? -1 : 1,
  );
  const milliOf = (parts) => (WHOLE_MILLI * gpusIn(parts)) / cards.length;
  return {
    parts: byQueue.map(([queue, parts]) => ({ queue, state: "used", milli: milliOf(parts) })),
  };
}

/** Of a part's pod, without its namespace. */
export const bareName = ({ pod }) => pod?.slice(pod.indexOf("/") + 1);
