// The server's speed now, and a graph of its last minute.

import { $, setTerms, setText } from "./dom.js";
import { rate } from "./format.js";

const speeds = Array(60).fill(0);

export function showSpeed(status) {
  const { tok_s: speed = 0, streamed_bytes_s: streamed = 0, running = 0, waiting = 0, kv_share: share = 0 } = status;
  speeds.shift();
  speeds.push(speed);
  const top = Math.max(...speeds) || 1, y = (value) => 101 - (97 * value) / top;
  const points = speeds.map((each, x) => `${x},${y(each)}`).join(" ");
  $("trace").setAttribute("points", `-2,110 -2,101 ${points} 61,${y(speed)} 61,110`);
  setText($("speed"), rate(speed));
  setTerms($("live"), [
    ["Weights streamed", `${rate(streamed / 1e9)} GB/s`],
    ["Requests", `${running} running, ${waiting} waiting`],
    ["KV in use", `${Math.ceil(100 * share)}%`],
  ]);
}

export function clearSpeed(reason) {
  speeds.fill(0);
  $("trace").removeAttribute("points");
  setText($("speed"), "–");
  setTerms($("live"), [["Server", reason]]);
}
