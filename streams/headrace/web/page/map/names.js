// Shortening names, so that they keep what tells them apart.

const MAX_CONTEXT = 24;
// With less of them than this, a name's two ends say nothing.
const MIN_END = 3;

export class Names {
  /** The beginnings after which two of the names differ. */
  #forks = new Set();

  constructor(names) {
    const sorted = [...new Set(names)].sort();
    sorted.slice(1).forEach((name, before) => {
      let same = 0;
      while (name[same] === sorted[before][same]) same++;
      this.#forks.add(name.slice(0, same));
    });
  }

  /** The name itself, and then ever shorter forms. Each shows every place where it forks. */
  *forms(name) {
    yield name;
    const places = Array.from(name, (_, at) => at);
    const forks = places.filter((at) => this.#forks.has(name.slice(0, at)));
    const around = (anchors, context) => {
      const isNear = (at) => anchors.some((anchor) => Math.abs(anchor - at) <= context);
      const isKept = (at) => isNear(at) || (isNear(at - 1) && isNear(at + 1));
      return places.map((at) => (isKept(at) ? name[at] : "…")).join("").replace(/…+/g, "…");
    };
    const least = forks.length ? MIN_END : 1;
    for (let context = MAX_CONTEXT; context >= least; context--)
      yield around([0, ...forks, name.length - 1], context);
    for (let context = MAX_CONTEXT; forks.length && context >= 0; context--)
      yield around(forks, context);
    if (forks.length) yield `…${name.slice(forks.at(-1), forks.at(-1) + MIN_END)}`;
  }
}
