// Queues' colours. The server numbers the queues, and style/theme.css has the palette.

const PALETTE_SIZE = 10;

export const OTHER = "--queue-other";

export function variableOf(number) {
  return number == null ? OTHER : `--queue-${number && ((number - 1) % PALETTE_SIZE) + 1}`;
}

/** The CSS variable of a queue in this state. */
export function queueVariable(state, name) {
  return variableOf(Object.hasOwn(state.colours, name) ? state.colours[name] : null);
}

export const queueColour = (state, name) => `var(${queueVariable(state, name)})`;
