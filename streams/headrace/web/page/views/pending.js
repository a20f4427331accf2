// The jobs that wait, and the allocator's reason for each.

import { go } from "../address.js";
import { fill, html } from "../dom.js";
import { amount, count, duration, number } from "../format.js";
import { searchField } from "../parts/fields.js";
import { start } from "../parts/forecast.js";
import {
  card,
  jobLink,
  link,
  message,
  podLink,
  queueName,
  someOf,
  table,
  tag,
} from "../parts/pieces.js";
import { plans } from "../parts/plans.js";
import { get } from "../requests.js";

const PAGE = 50;
const PODS_SHOWN = 3;
const HEADINGS = ["Job", "Queue", "#Pods", "#GPUs", "#Priority", "#Age", "Starts", "Reason"];

const reasons = html("div.choice", { role: "group", "aria-label": "Reason" });
const list = html("div.scroll.folding.pending");
const arranged = html("div.plans");
const pager = html("footer.pager");

export const title = "Pending";
export const element = html(
  "div.stack",
  arranged,
  card("Pending jobs", [searchField("Search jobs, queues and reasons"), reasons], list, pager),
);

export async function load({ q, reason, skip }, state, signal) {
  const found = await get("pending", { at: state.offset, q, reason, skip, limit: PAGE }, signal);
  return () => {
    fill(arranged, plans(state));
    const counts = { ...(reason && { [reason]: 0 }), ...found.reasons };
    const button = (value, text) =>
      html(
        "button",
        {
          "aria-pressed": value === reason,
          "data-key": value ?? "all",
          onclick: () => go({ reason: value, skip: null }),
        },
        text,
      );
    fill(
      reasons,
      button(undefined, "All"),
      Object.keys(counts)
        .sort()
        .map((name) => button(name, `${name} ${number(counts[name])}`)),
    );
    const empty =
      q || reason || skip
        ? ["No pending job matches", "Try other words, or another moment."]
        : ["Nothing is pending", "Every pod has a place at this moment."];
    fill(
      list,
      found.jobs.length
        ? table(
            HEADINGS,
            found.jobs.map((job) => cells(job, state)),
          )
        : message(...empty),
    );
    const first = Number(skip ?? 0);
    const range =
      found.total > PAGE && `${number(first + 1)} to ${number(first + found.jobs.length)} of `;
    fill(
      pager,
      html("span.quiet", range, count(found.total, "job"), ", the oldest first"),
      first > 0 && link({ skip: Math.max(0, first - PAGE) || null }, "Previous"),
      first + PAGE < found.total && link({ skip: first + PAGE }, "Next"),
    );
  };
}

function cells(job, state) {
  const pods = someOf(job.pods.slice(0, PODS_SHOWN).map(podLink), job.pod_count);
  return [
    job.lone ? podLink(job.pods[0]) : [jobLink(job.name), html("p.members", pods)],
    queueName(state, job.queue),
    number(job.pod_count),
    job.wanted.gpu ? amount("gpu", job.wanted.gpu) : "–",
    number(job.priority),
    duration(state.time_ms - job.since_ms),
    start(job.forecast, state.time_ms),
    job.reason
      ? [tag(job.reason === "WaitingForRoom" ? "info" : "warn", job.reason), " ", job.message]
      : html("span.quiet", "Not yet considered"),
  ];
}
