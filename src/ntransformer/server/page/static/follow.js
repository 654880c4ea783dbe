// Keeps the end of the conversation in view, until the user scrolls up, and again once they return.

import { $ } from "./dom.js";

/** Scroll positions are rounded, and an end that moves is hard to hit. */
const ROUNDING = 2, NEAR = 48;

const log = $("log");
let isFollowing = true, top = 0;

/** Growth never moves the view, so a move away from the end is the user's. */
function observe() {
  const gap = log.scrollHeight - log.clientHeight - log.scrollTop;
  if (gap <= ROUNDING || (log.scrollTop > top && gap <= NEAR)) isFollowing = true;
  else if (log.scrollTop < top) isFollowing = false;
  top = log.scrollTop;
  $("latest").hidden = isFollowing;
}

/** After anything has changed its size. */
export function keepUp() {
  observe();
  if (isFollowing) follow();
}

export function follow() {
  isFollowing = $("latest").hidden = true;
  log.scrollTop = log.scrollHeight;
  top = log.scrollTop;
}

/** Before something opens that the user will want to read from its start. */
export function stay() {
  isFollowing = false;
}

log.addEventListener("scroll", observe);
const sizes = new ResizeObserver(keepUp);
sizes.observe(log);
sizes.observe($("turns"));
$("latest").onclick = () => {
  follow();
  log.focus();
};
