// The one tooltip, which follows the pointer.

import { onMove } from "../address.js";
import { fill, html } from "../dom.js";

const GAP = 14;

const tip = document.body.appendChild(html("div.tip", { role: "tooltip", hidden: "" }));

export function showTip({ clientX, clientY }, ...content) {
  fill(tip, content);
  tip.hidden = false;
  const beside = (pointer, size, room) =>
    Math.max(0, pointer + GAP + size > room ? pointer - GAP - size : pointer + GAP);
  tip.style.left = `${beside(clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(clientY, tip.offsetHeight, innerHeight)}px`;
}

export function hideTip() {
  tip.hidden = true;
}

onMove(hideTip);
