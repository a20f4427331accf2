// A chart over the log's time. Pointing reads it, and a click moves the page to that moment.

import { go, moment } from "../address.js";
import { fill, html, svg } from "../dom.js";
import { brief, number, tickTime, timestamp } from "../format.js";
import { bandPath, linePath } from "./bands.js";
import { key, message, swatch } from "./pieces.js";
import { hideTip, showTip } from "./tip.js";

const MARGIN = { left: 56, right: 16, top: 12, bottom: 24 };
// The last sample holds for a while too, or it could not be seen.
const OVERHANG = 0.04;
const HEADROOM = 1.08;
const MIN_TICK_WIDTH = 96;
const TIME_STEPS_S = [
  1, 5, 15, 30, 60, 300, 600, 900, 1800, 3600, 10800, 21600, 43200, 86400, 604800,
];

export class Chart {
  #plot = html("div.plot");
  #legend = html("ul.legend");
  #content = null;
  element = html("div.chart", this.#plot, this.#legend);

  constructor() {
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
  }

  /**
   * `bands` have a name, a colour, `values`, `lower` and `upper`. `lines` have a name, `values`
   * and the class of their `stroke`. `scale` takes a value to the unit that is shown.
   */
  show({ title, history, state, bands, lines = [], scale = (value) => value }) {
    this.#content = { title, history, state, bands, lines, scale };
    fill(
      this.#legend,
      [...bands, ...lines].map((each) => key(mark(each), each.name)),
    );
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#plot;
    if (!this.#content || !width) return;
    const { title, history, state, bands, lines, scale } = this.#content;
    const times = history.time_ms;
    if (!times.length)
      return fill(this.#plot, message("No history yet", "It fills in as the log is read."));

    const [start, right, bottom] = [times[0], width - MARGIN.right, height - MARGIN.bottom];
    const span = Math.max(times.at(-1), state.time_ms) - start || 1000;
    const x = (time) =>
      MARGIN.left + ((right - MARGIN.left) * (time - start)) / (span * (1 + OVERHANG));
    const peaks = [...bands.map((band) => band.upper), ...lines.map((line) => line.values)];
    const lasting = (values) => values.filter((_, at) => times[at + 1] !== times[at]);
    const peak = scale(Math.max(0, ...peaks.map((values) => Math.max(...lasting(values))))) || 1;
    const level = (value) => bottom - ((bottom - MARGIN.top) * value) / (HEADROOM * peak);
    const y = (value) => level(scale(value));
    const xs = times.map(x);
    const end = state.time_ms <= times.at(-1) ? right : xs.at(-1);
    const upright = (name, at) =>
      svg(`line.${name}`, { x1: at, x2: at, y1: MARGIN.top - 6, y2: bottom });
    const sampleAt = (event) => {
      const pointer = event.clientX - this.#plot.getBoundingClientRect().left;
      return Math.max(
        0,
        xs.findLastIndex((each) => each <= pointer),
      );
    };
    const attributes = {
      width,
      height,
      role: "img",
      "aria-label": title,
      onpointermove: (event) => showTip(event, this.#reading(sampleAt(event))),
      onpointerleave: hideTip,
      onclick: (event) => go(moment(history.offset[sampleAt(event)])),
    };
    fill(
      this.#plot,
      svg(
        "svg",
        attributes,
        levelsUpTo(peak, height).map((value) => [
          svg("line.grid", { x1: MARGIN.left, x2: right, y1: level(value), y2: level(value) }),
          svg("text.level", { x: MARGIN.left - 8, y: level(value) + 4 }, brief(value)),
        ]),
        timesWithin(start, span, width).map((time) =>
          svg("text.time", { x: x(time), y: height - 6 }, tickTime(time, span)),
        ),
        bands.map(({ colour, lower, upper }) =>
          svg("path.band", { d: bandPath(xs, end, lower, upper, y), style: { fill: colour } }),
        ),
        lines.map(({ stroke, values }) =>
          svg(`path.line.${stroke}`, { d: linePath(xs, end, values, y) }),
        ),
        state.time_ms >= start && upright("now", x(state.time_ms)),
      ),
    );
  }

  #reading(sample) {
    const { history, bands, lines, scale } = this.#content;
    const rows = [...lines, ...bands.toReversed()].filter((each) => each.values[sample] != null);
    return [
      html("strong", timestamp(history.time_ms[sample])),
      html(
        "ul",
        rows.map((each) =>
          key(mark(each), [each.name, html("b", number(scale(each.values[sample])))]),
        ),
      ),
    ];
  }
}

function mark({ colour, stroke }) {
  return colour
    ? swatch(colour)
    : svg("svg.stroke", { width: 18, height: 8 }, svg(`path.line.${stroke}`, { d: "M0,4H18" }));
}

function levelsUpTo(peak, height) {
  const top = HEADROOM * peak;
  const rough = top / Math.max(3, Math.min(8, Math.floor(height / 36)));
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(
    peak > 2 || Number.isInteger(peak) ? 1 : 0,
    [1, 2, 5, 10].find((each) => each * power >= rough) * power,
  );
  return Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
}

function timesWithin(start, span, width) {
  const rough = span / Math.max(1, (width - MARGIN.left) / MIN_TICK_WIDTH);
  const step = TIME_STEPS_S.map((seconds) => seconds * 1000).find((each) => each >= rough) ?? rough;
  const first = Math.ceil(start / step) * step;
  return Array.from(
    { length: Math.floor((start + span - first) / step) + 1 },
    (_, index) => first + index * step,
  );
}
