// One node: its cards, its pods and its labels.

import { queueColour } from "../colours.js";
import { html } from "../dom.js";
import { amount, count, number, sentence, timestamp } from "../format.js";
import { partBoxes } from "../map/tiles.js";
import { WHOLE_MILLI, gpusIn, isIdle, usedParts } from "../map/use.js";
import { podLink, queueName, stageTag, table, tag } from "../parts/pieces.js";
import { facts, section } from "./sections.js";

// The sevenths of a full MIG card add up to a little less than the whole.
const MIN_REST = 0.01;
const STATES = { leaving: ["bad", "Leaving"], held: ["info", "Nominated"] };

export function nodeDetail({ node, cards, pods, reservations }, state) {
  const used = (resource, unit) =>
    `${amount(resource, node.used[resource] ?? 0)} of ${amount(resource, node.allocatable[resource] ?? 0)} ${unit}`;
  const models = [...new Set(node.cards.map((card) => card.model).filter(Boolean))];
  const labels = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  const taints = node.taints.map(
    ({ key, value, effect }) => `${key}${value ? `=${value}` : ""}:${effect}`,
  );
  const now = state.time_ms;
  const reserved = reservations.find((each) => each.start_ms <= now && now < each.end_ms);
  const idle = reserved ? `Reserved by ${reserved.name}` : "Free";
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
      reserved && tag("info", "Reserved"),
      Boolean(node.beyond_cards_milli) && tag("bad", "More pods than cards"),
    ),
    [node.problem, node.gpu_problem, node.cordon_problem]
      .filter(Boolean)
      .map((problem) => html("p.problem", sentence(problem))),
    facts({
      Model: models.join(", "),
      Free: cards.length > 0 && freeCards(cards, reserved),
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
          cards.map((card, index) => cardRow(card, index, idle, state)),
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

function freeCards(cards, reserved) {
  const [whole, usable] = [cards.filter(isIdle).length, cards.filter((card) => !card.fault)];
  // What is held for a nominated pod may be what a leaving one still has.
  const taken = ({ parts }, other) =>
    gpusIn(parts.filter((part) => part.state === "used" || part.state === other));
  const left = (card) => Math.max(0, 1 - Math.max(taken(card, "held"), taken(card, "leaving")));
  const rest = usable.filter((card) => !isIdle(card)).reduce((sum, card) => sum + left(card), 0);
  return [
    `${whole} of ${count(cards.length, "card")}`,
    rest >= MIN_REST && `, and ${count(rest, "GPU")} in parts of others`,
    reserved && whole + rest >= MIN_REST && `, but reserved by ${reserved.name}`,
  ];
}

function cardRow(card, index, idle, state) {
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
  const held = card.parts.some((part) => part.state === "held") && "Held";
  const use = taken ? `${number(100 * taken)}% in use` : held || (!card.fault && idle);
  const layout = geometry && `${card.cutting ? "Becoming " : ""}${geometry}`;
  const named = card.parts.filter((part) => part.pod);
  const users = [...Map.groupBy(named, (part) => `${part.pod} ${part.state}`).values()];
  return html(
    "li",
    html("span.quiet", String(index)),
    html("span.strip", parts),
    html("span.quiet.note", card.fault && [tag("bad", sentence(card.fault)), " "], layout || use),
    users.length > 0 && html("ul.users", users.map(user)),
  );
}

function user(parts) {
  const [{ pod, state, profile }] = parts;
  const size = profile
    ? parts.map((part) => part.profile).join(", ")
    : gpusIn(parts) < 1 && `${number(100 * gpusIn(parts))}%`;
  return html(
    "li",
    podName({ name: pod, ...parts[0] }),
    size && html("span.quiet", ` ${size}`),
    STATES[state] && [" ", tag(...STATES[state])],
  );
}

const podName = ({ name, replacement }) => [replacement && "Replacement of ", podLink(name)];

function reservationCells({ name, start_ms: startMs, end_ms: endMs, queues }) {
  return [name, timestamp(startMs), timestamp(endMs), queues.join(", ") || "Maintenance"];
}

function podCells(pod, state) {
  return [
    podName(pod),
    queueName(state, pod.queue),
    number(pod.gpu_milli / WHOLE_MILLI),
    stageTag(pod.stage),
  ];
}
