// Why a pod or a job waits, was evicted or was placed. docs/explain.md describes the fields.

import { html } from "../dom.js";
import { amount, count, duration, label, number, sentence, timestamp } from "../format.js";
import { start } from "../parts/forecast.js";
import {
  allOf,
  jobLink,
  nodeLink,
  offsetLink,
  podLink,
  podLinkAsOf,
  queueName,
  stageTag,
  table,
  tag,
} from "../parts/pieces.js";
import { facts, section } from "./sections.js";

const MAX_NAMED = 6;
const MAX_PODS_LISTED = 50;
const OUTCOMES = {
  evicted: "Why it was evicted",
  failed: "Why its eviction was tried",
  open: "Why it is being evicted",
};

const lead = (text) => html("p.lead", `${text}.`);
const named = (names, make = podLink) =>
  names.length > 0 && allOf(`${names[0]} ${names.length}`, names.map(make), MAX_NAMED);
const decided = (found) => [`${timestamp(found.time_ms)}, offset `, offsetLink(found.offset)];

export function explanation(found, state) {
  const isJob = found.kind === "job";
  const [pod] = found.pods;
  const isGone = found.pods.every((each) => each.stage === "deleted");
  return [
    !isJob &&
      html(
        "p.status",
        stageTag(pod.stage),
        pod.node && pod.stage !== "deleted" && html("span", "on ", nodeLink(pod.node)),
      ),
    found.waiting && (isGone ? lastWait : waiting)(found.waiting, isJob, state),
    found.eviction && eviction(found.eviction, isJob, state),
    found.placement && placement(found.placement, isJob, state),
    isJob && members(found.pods),
    section(
      found.timeline_truncated ? "Timeline, without its start" : "Timeline",
      html(
        "ol.timeline",
        found.timeline.map((entry) => happening(entry, isJob)),
      ),
    ),
  ];
}

function remedyText({ changes, node, evicts }) {
  return [
    sentence(changes.map((change) => change.message).join("; and ")),
    `: it gets ${node}`,
    evicts.length ? [", evicting ", named(evicts)] : ".",
  ];
}

/** A pod that has gone has no place in line, no start to expect and nothing left to change. */
function lastWait(found, isJob, state) {
  return section(
    "Why it had not started when it was deleted",
    lead(found.message),
    facts({
      Reason: found.reason && tag("plain", found.reason),
      Pod: isJob && podLink(found.pod),
      "As of": decided({ ...found, offset: found.basis_offset }),
    }),
    found.remedies.length > 0 && [
      html("h4", "What would have placed it"),
      html(
        "ul.remedies",
        found.remedies.map((each) => html("li", remedyText(each))),
      ),
    ],
    found.nodes && nodeCounts(found.nodes),
    shares(found, state),
  );
}

function waiting(found, isJob, state) {
  const { line, remedies, tried, reason } = found;
  const instructions = (changes) => [
    [...new Set(changes.map((change) => change.how))].map(
      (how) => how && html("p.quiet", `${how}.`),
    ),
    changes.map(({ command }) => command && html("code.command", command)),
  ];
  const nextStep = (change) => html("li", `${change.message}.`, instructions([change]));
  const remedy = (each) => html("li", remedyText(each), instructions(each.changes));
  const isStuck = !remedies.length && reason && reason !== "WaitingForRoom";
  return section(
    "Why it waits",
    lead(found.message),
    facts({
      Reason: reason && tag("warn", reason),
      Pod: isJob && podLink(found.pod),
      Position: line && `${number(line.position)} of ${number(line.length)} in its queue`,
      Starts: start({ ...found.forecast, position: null }, found.time_ms),
      Behind: line && named(line.ahead, jobLink),
      "Served first": line && named(line.queues_ahead, String),
    }),
    remedies.length > 0 && [
      html("h4", "What would place it"),
      html("ul.remedies", remedies.map(remedy)),
    ],
    isStuck && html("p.quiet", "No remedy was found that makes the allocator place it."),
    found.next_steps.length > 0 && [
      html("h4", "Next steps, though they do not place it at once"),
      html("ul.remedies", found.next_steps.map(nextStep)),
    ],
    tried.map((change) => html("p.quiet", `Not enough: ${change.message}.`)),
    found.search_cut_short &&
      html("p.quiet", "The search stopped at its limit, with changes left untried."),
    found.nodes && nodeCounts(found.nodes),
    shares(found, state),
  );
}

function eviction(found, isJob, state) {
  return section(
    OUTCOMES[found.outcome],
    lead(found.message),
    facts({
      Decided: decided(found),
      Pod: isJob && podLink(found.pod),
      From: found.node && nodeLink(found.node),
      "To restart on": found.moved_to && nodeLink(found.moved_to),
      For: found.for_job && podLink(found.for_job),
      "With it went": named(
        found.victims.filter((name) => name !== found.pod),
        podLinkAsOf(found.offset),
      ),
      "Had run for": found.ran_ms != null && duration(found.ran_ms),
      "Minimum runtime": found.min_runtime_ms && duration(found.min_runtime_ms),
    }),
    shares(found, state),
  );
}

function placement(found, isJob, state) {
  const measures = [...new Set(found.options.flatMap((option) => Object.keys(option.figures)))];
  const option = ({ node, figures, lost_on: lostOn }) => [
    nodeLink(node),
    ...measures.map((name) => (name in figures ? number(figures[name]) : "")),
    lostOn ? label(lostOn) : tag("good", "Chosen"),
  ];
  return section(
    found.held ? "Why it was nominated there" : "Why it was placed there",
    lead(found.message),
    facts({
      Decided: decided(found),
      Pod: isJob && podLink(found.pod),
      Node: nodeLink(found.seat.node),
      Cards: found.seat.cards.join(", "),
      "Choice of cards": found.card_message,
    }),
    nodeCounts(found.nodes),
    found.options.length > 1 && [
      html("h4", "The best nodes"),
      html(
        "div.wide",
        table(
          ["Node", ...measures.map((name) => `#${label(name)}`), "Lost on"],
          found.options.map(option),
        ),
      ),
    ],
    shares(found, state),
  );
}

function nodeCounts({ total, fitting, failed }) {
  const rows = [{ nodes: fitting, message: "fit", tone: "fits" }, ...failed].map(
    ({ nodes, message, tone = "fails" }) =>
      html(
        "li",
        html("b", number(nodes)),
        html(
          `span.meter.${tone}`,
          html("span", { style: { width: `${(100 * nodes) / (total || 1)}%` } }),
        ),
        html("span", message),
      ),
  );
  return [html("h4", `Of ${count(total, "node")}`), html("ul.counts", rows)];
}

function shares({ queues }, state) {
  const figures = ["allocated", "request", "fair_share", "deserved", "limit"];
  const rows = queues.map((queue) => [
    queueName(state, queue.name),
    ...figures.map((name) => amount("gpu", queue[name].gpu)),
  ]);
  return (
    rows.length > 0 && [
      html("h4", "Its queue's GPUs then"),
      table(["Queue", "#In use", "#Demand", "#Fair", "#Quota", "#Limit"], rows),
    ]
  );
}

function members(pods) {
  const listed = (some) =>
    table(
      ["Pod", "Stage", "Node"],
      some.map((pod) => [podLink(pod.name), stageTag(pod.stage), pod.node && nodeLink(pod.node)]),
    );
  const rest = pods.slice(MAX_PODS_LISTED);
  const more = html("summary", `and ${count(rest.length, "more pod")}`);
  return section(
    "Pods",
    listed(pods.slice(0, MAX_PODS_LISTED)),
    rest.length > 0 && html("details", { "data-key": "pods" }, more, listed(rest)),
  );
}

function happening(entry, isJob) {
  const when = html("p.quiet", timestamp(entry.time_ms), " · offset ", offsetLink(entry.offset));
  return html(
    "li",
    { "data-event": entry.event },
    when,
    html("p", entry.message),
    isJob && html("div", named(entry.pods)),
  );
}
