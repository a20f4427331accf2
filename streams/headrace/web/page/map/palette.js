// The style sheet's colours, as a canvas needs them.

const LIGHT_INK_BELOW = 140;

/** It holds the present theme's, so make a new one for each drawing. */
export class Palette {
  #style = getComputedStyle(document.documentElement);
  #colours = new Map();

  of(variable) {
    if (!this.#colours.has(variable))
      this.#colours.set(variable, this.#style.getPropertyValue(variable).trim());
    return this.#colours.get(variable);
  }

  font(size, weight = 400) {
    return `${weight} ${size}px ${this.of("--font")}`;
  }

  /** For text on this `#rrggbb`. */
  inkOn(colour) {
    const [red, green, blue] = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
    return 0.299 * red + 0.587 * green + 0.114 * blue < LIGHT_INK_BELOW ? "#ffffff" : "#10151c";
  }
}
