// One node: its cards, its pods and its labels.

import { queueColour } from "../colours.js";
import { html } from "../dom.js";
import { amount, number, sentence, timestamp } from "../format.js";
import { partBoxes } from "../map/tiles.js";
import { WHOLE_MILLI, gpusIn, usedParts } from "../map/use.js";
import { podLink, queueName, stageTag, table, tag } from "../parts/pieces.js";
import { facts, section } from "./sections.js";

export function nodeDetail({ node, cards, pods, reservations }, state) {
  const used = (resource, unit) =>
    `${amount(resource, node.used[resource] ?? 0)} of ${amount(resource, node.allocatable[resource] ?? 0)} ${unit}`;
  const models = [...new Set(node.cards.map((card) => card.model).filter(Boolean))];
  const labels = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  const taints = node.taints.map(
    ({ key, value, effect }) => `${key}${value ? `=${value}` : ""}:${effect}`,
  );
  const chips = (texts) =>
    html(
      "ul.chips",
      texts.map((text) => html("li", text)),
    );
  return [
    html(
      "p.status",
      node.ready ? tag("good", "Ready") : tag("bad", "Not ready"),
      node.cordoned && tag("warn", "Cordoned"),
      Boolean(node.beyond_cards_milli) && tag("bad", "More pods than cards"),
    ),
    [node.problem, node.gpu_problem, node.cordon_problem]
      .filter(Boolean)
      .map((problem) => html("p.problem", sentence(problem))),
    facts({
      Model: models.join(", "),
      Sharing: node.dialect ?? (node.cards.some((card) => card.device) ? "DRA" : undefined),
      "Other devices": node.devices
        ?.map(({ driver, count, used }) => `${driver}: ${used} of ${count} in use`)
        .join("; "),
      CPU: used("cpu", "cores"),
      Memory: used("memory", "GiB"),
    }),
    cards.length > 0 &&
      section(
        "Cards",
        html(
          "ol.cards",
          cards.map((card, index) => cardRow(card, index, state)),
        ),
      ),
    section(
      "Pods",
      pods.length
        ? table(
            ["Pod", "Queue", "#GPUs", "Stage"],
            pods.map((pod) => podCells(pod, state)),
          )
        : html("p.quiet", "None."),
    ),
    reservations.length > 0 &&
      section(
        "Reservations",
        table(["Name", "From", "Until", "For"], reservations.map(reservationCells)),
      ),
    taints.length > 0 && section("Taints", chips(taints)),
    labels.length > 0 && section("Labels", chips(labels)),
  ];
}

function cardRow(card, index, state) {
  const parts = partBoxes(card, { x: 0, width: 100 }, true).map(({ part, box }) => {
    const style = {
      left: `${box.x}%`,
      width: `${box.width}%`,
      color: queueColour(state, part.queue),
    };
    return html(`span.part.${part.state}`, {
      style,
      title: [part.pod, part.profile, part.state].filter(Boolean).join(", "),
    });
  });
  const slices = [
    ...Map.groupBy(
      card.parts.filter((part) => part.profile),
      (part) => part.profile,
    ),
  ];
  const taken = gpusIn(usedParts([card]));
  const geometry = slices
    .map(([profile, alike]) => `${alike.length}\u00a0×\u00a0${profile}`)
    .join(", ");
  const use = taken ? `${number(100 * taken)}% in use` : "Free";
  const note = card.fault
    ? tag("bad", card.fault)
    : [card.cutting && "Becoming ", geometry || use];
  return html(
    "li",
    html("span.quiet", String(index)),
    html("span.strip", parts),
    html("span.quiet", note),
  );
}

function reservationCells({ name, start_ms: startMs, end_ms: endMs, queues }) {
  return [name, timestamp(startMs), timestamp(endMs), queues.join(", ") || "Maintenance"];
}

function podCells(pod, state) {
  return [
    podLink(pod.name),
    queueName(state, pod.queue),
    number(pod.gpu_milli / WHOLE_MILLI),
    stageTag(pod.stage),
  ];
}
