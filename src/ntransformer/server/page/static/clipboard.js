// The Copy buttons.

import { announce } from "./alerts.js";
import { button, make } from "./dom.js";

const SHOWN_MS = 1500;

export function copyButton(label, text) {
  let timer;
  const element = button("Copy", async () => {
    element.textContent = (await copy(text())) ? "Copied" : "Not copied: select the text instead";
    announce(element.textContent);
    clearTimeout(timer);
    timer = setTimeout(() => (element.textContent = "Copy"), SHOWN_MS);
  }, { ariaLabel: label });
  return element;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // On plain HTTP only localhost has that API. Any page may copy a selection.
    const focused = document.activeElement;
    const field = make("textarea", { className: "unseen", value: text, readOnly: true });
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    focused?.focus({ preventScroll: true });
    return copied;
  }
}
