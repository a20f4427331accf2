// A chart over the log's time. Pointing reads it, and a click moves the page to that moment.

import { go, moment } from "../address.js";
import { fill, html, svg } from "../dom.js";
import { brief, duration, number, tickTime, timestamp } from "../format.js";
import { Palette } from "../map/palette.js";
import uPlot from "../uplot/uPlot.esm.js";
import { key, message, swatch } from "./pieces.js";
import { hideTip, showTip } from "./tip.js";

// The last sample holds for a while too, or it could not be seen.
const OVERHANG = 0.02;
const HEADROOM = 1.08;
const STROKES = {
  solid: ["--ink", []],
  dashed: ["--ink", [6, 4]],
  dotted: ["--bad", [2, 2.5]],
};

export class Chart {
  #plot = html("div.plot", {
    role: "img",
    onpointermove: (event) => this.#point(event),
    onpointerleave: hideTip,
    onclick: (event) => this.#click(event),
  });
  #legend = html("ul.legend");
  #content = null;
  #drawn = null;
  element = html("div.chart", this.#plot, this.#legend);

  constructor() {
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
    addEventListener("themechange", () => this.#draw());
  }

  /**
   * `bands` lie one on another, and have a name, the `variable` of their colour, `values` and
   * `upper`. `lines` have a name, `values` and a `stroke`. `scale` gives the unit that is shown,
   * and `figure` says what a value is of the time that it stands for.
   */
  show({ title, history, state, bands, lines = [], scale = (value) => value, figure = "Mean" }) {
    this.#content = { history, state, bands, lines, scale, figure };
    this.#plot.ariaLabel = title;
    fill(
      this.#legend,
      [...bands, ...lines].map((each) => key(mark(each), each.name)),
    );
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#plot;
    if (!this.#content || !width) return;
    const { history, state, bands, lines, scale } = this.#content;
    const [times, palette] = [history.time_ms, new Palette()];
    this.#drawn?.destroy();
    this.#drawn = null;
    fill(this.#plot, !times.length && message("No history yet", "It fills in as the log is read."));
    if (!times.length) return;

    // Of the samples of one instant only the last counts, or each would be a spike.
    const lasting = [...times.keys()].filter((at) => times[at + 1] !== times[at]);
    const span = times.at(-1) - times[0] || 1000;
    const column = (values) =>
      [...lasting, lasting.at(-1)].map((at) => (values[at] == null ? null : scale(values[at])));
    const common = { paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } };
    const axis = {
      stroke: palette.of("--quiet"),
      font: palette.font(11),
      grid: { stroke: palette.of("--line"), width: 1 },
      ticks: { show: false },
    };
    const downwards = bands.toReversed();
    const options = {
      width,
      height,
      ms: 1,
      tzDate: (time) => uPlot.tzDate(new Date(time), "Etc/UTC"),
      padding: [10, 24, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      scales: { y: { range: (_, least, most) => [0, HEADROOM * (most || 1)] } },
      axes: [
        { ...axis, size: 26, space: 96, values: (_, all) => all.map((at) => tickTime(at, span)) },
        { ...axis, size: 56, values: (_, all) => all.map(brief) },
      ],
      series: [
        {},
        ...downwards.map(({ variable }) => ({ ...common, width: 0, fill: palette.of(variable) })),
        ...lines.map(({ stroke }) => {
          const [variable, dash] = STROKES[stroke];
          return { ...common, width: 1.5, stroke: palette.of(variable), dash };
        }),
      ],
      hooks: { draw: [(plot) => markMoment(plot, state.time_ms)] },
    };
    const data = [
      [...lasting.map((at) => times[at]), times.at(-1) + span * OVERHANG],
      ...downwards.map((band) => column(band.upper)),
      ...lines.map((line) => column(line.values)),
    ];
    this.#drawn = new uPlot(options, data, this.#plot);
  }

  #sampleAt({ clientX }) {
    const time = this.#drawn.posToVal(clientX - this.#drawn.over.getBoundingClientRect().left, "x");
    return Math.max(
      0,
      this.#content.history.time_ms.findLastIndex((each) => each <= time),
    );
  }

  #click(event) {
    if (this.#drawn) go(moment(this.#content.history.offset[this.#sampleAt(event)]));
  }

  #point(event) {
    if (!this.#drawn) return;
    const [{ history, bands, lines, scale, figure }, sample] = [
      this.#content,
      this.#sampleAt(event),
    ];
    const [from, until] = history.time_ms.slice(sample, sample + 2);
    const rows = [...lines, ...bands.toReversed()].filter((each) => each.values[sample] != null);
    showTip(
      event,
      html("strong", timestamp(from)),
      until - from >= 1000 && html("p.quiet", `${figure} of the next ${duration(until - from)}`),
      html(
        "ul",
        rows.map((each) =>
          key(mark(each), [each.name, html("b", number(scale(each.values[sample])))]),
        ),
      ),
    );
  }
}

function markMoment(plot, timeMs) {
  const left = plot.valToPos(Math.min(timeMs, plot.scales.x.max), "x");
  plot.over.querySelector(".now")?.remove();
  if (left >= 0) plot.over.append(html("span.now", { style: { left: `${left}px` } }));
}

function mark({ variable, stroke }) {
  return variable
    ? swatch(`var(${variable})`)
    : svg("svg.stroke", { width: 18, height: 8 }, svg(`path.line.${stroke}`, { d: "M0,4H18" }));
}
