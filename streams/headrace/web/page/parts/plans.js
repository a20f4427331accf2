// What administrators have arranged: Reservations, and the jobs that are next in line.

import { html } from "../dom.js";
import { card, nodeLink, podLink, someOf, table, tag } from "./pieces.js";

const MAX_NODES_NAMED = 4;
const TONES = { Active: "good", Started: "good", Scheduled: "info", Waiting: "info" };

const phase = ({ phase: name }) =>
  tag(TONES[name] ?? "bad", name === "NotFound" ? "Not found" : name);
const when = (time) => (time ? html("time", time.slice(0, 16).replace("T", " ")) : "");

export function plans({ reservations, next_jobs: nextJobs }) {
  const reservation = ([name, each]) => [
    [name, " ", phase(each)],
    each.start && (each.queues.join(", ") || "Maintenance"),
    when(each.start),
    when(each.end),
    someOf(each.nodes.slice(0, MAX_NODES_NAMED).map(nodeLink), each.nodes.length),
    each.message,
  ];
  const nextJob = ([name, each]) => [[name, " ", phase(each)], podLink(each.job), each.message];
  const listed = (title, headings, rows) =>
    rows.length > 0 && card(title, null, html("div.scroll.folding", table(headings, rows)));
  return [
    listed(
      "Reservations",
      ["Name", "For", "From", "Until", "Nodes", "Status"],
      Object.entries(reservations)
        .filter(([, each]) => each.phase !== "Ended")
        .map(reservation),
    ),
    listed("Next in line", ["NextJob", "Job", "Status"], Object.entries(nextJobs).map(nextJob)),
  ];
}
