// What the user must not miss. It stands above the message box, where it is always in view.

import { $, button, make } from "./dom.js";

const shown = new Map();

/** There is at most one alert on each topic. `actions` maps a button's label to what it does. */
export function showAlert(topic, text, actions = {}) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  clearAlert(topic);
  const buttons = Object.entries(actions).map(([label, act]) => button(label, act, { className: "" }));
  shown.set(topic, make("div", { className: "alert" }, make("span", {}, text), ...buttons));
  $("alerts").append(shown.get(topic));
}

export function clearAlert(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

/** For screen readers alone. */
export function announce(text) {
  $("announcer").textContent = text;
}
