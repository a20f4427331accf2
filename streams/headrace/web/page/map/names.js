// Shortening names, so that they keep what tells them apart.

const MAX_CONTEXT = 24;
// With less of them than this, a name's two ends say nothing.
const MIN_END = 2;

export class Names {
  /** The beginnings after which two of the names differ. */
  #forks = new Set();
  #fitted = new Map();

  constructor(names) {
    const sorted = [...new Set(names)].sort();
    sorted.slice(1).forEach((name, before) => {
      let same = 0;
      while (name[same] === sorted[before][same]) same++;
      this.#forks.add(name.slice(0, same));
    });
  }

  /** The longest form that is no wider than `room`, or nothing. */
  fit(name, room, widthOf) {
    const key = `${room} ${name}`;
    if (!this.#fitted.has(key)) this.#fitted.set(key, this.#firstWithin(name, room, widthOf));
    return this.#fitted.get(key);
  }

  #firstWithin(name, room, widthOf) {
    for (const form of this.#forms(name)) if (widthOf(form) <= room) return form;
    return "";
  }

  /** The name itself, and then ever shorter forms. Each shows every place where it forks. */
  *#forms(name) {
    yield name;
    const places = Array.from(name, (_, at) => at);
    const forks = places.filter((at) => this.#forks.has(name.slice(0, at)));
    const around = (anchors, context) => {
      const isNear = (at) => anchors.some((anchor) => Math.abs(anchor - at) <= context);
      const isKept = (at) => isNear(at) || (isNear(at - 1) && isNear(at + 1));
      return places
        .map((at) => (isKept(at) ? name[at] : "…"))
        .join("")
        .replace(/…+/g, "…");
    };
    for (let context = MAX_CONTEXT; context >= MIN_END; context--)
      yield around([0, ...forks, name.length - 1], context);
    for (let context = MAX_CONTEXT; forks.length && context >= 0; context--)
      yield around(forks, context);
    if (forks.length) yield `…${name.slice(forks.at(-1), forks.at(-1) + MIN_END + 1)}`;
  }
}
