// When a job is expected to start. docs/forecasts.md describes the fields.

import { html } from "../dom.js";
import { duration, number, timestamp } from "../format.js";

const NO_BASIS = {
  UnknownRunTimes: "Run times unknown",
  NeedsChange: "Not without a change",
  TooFarAhead: "Too far ahead",
};

export function start(forecast, nowMs) {
  if (!forecast) return html("span.quiet", "No forecast yet");
  const { expected_ms: expected, earliest_ms: earliest, latest_ms: latest, position } = forecast;
  const place = position && html("p.members", `Number ${number(position)} in its queue`);
  if (expected == null) return [html("span.quiet", NO_BASIS[forecast.no_basis]), place];
  const soonest = earliest > nowMs ? duration(earliest - nowMs) : "Now";
  return [
    html(
      "span",
      { title: `${timestamp(expected)}, as forecast at ${timestamp(forecast.made_ms)}` },
      expected > nowMs ? `In ${duration(expected - nowMs)}` : "Due",
    ),
    latest > nowMs && html("p.members", `${soonest} to ${duration(latest - nowMs)}, 80% likely`),
    place,
  ];
}
