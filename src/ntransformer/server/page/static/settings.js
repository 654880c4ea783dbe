// The settings. Their limits are in the form itself, and a value outside them is neither kept nor sent.

import { $, onSubmit } from "./dom.js";
import { openDrawer } from "./drawers.js";
import { lasting } from "./storage.js";

const form = $("settings");

function load(field) {
  field.value = lasting.get(`setting:${field.id}`) ?? "";
  if (!field.validity.valid || field.selectedIndex < 0) field.value = "";
  apply(field);
}

function apply(field) {
  field.ariaInvalid = !field.validity.valid;
  if (field.id === "theme") document.documentElement.dataset.theme = field.value;
}

for (const field of form.elements) load(field);
lasting.watch((name) => [...form.elements].filter(({ id }) => name === `setting:${id}`).forEach(load));
onSubmit(form, () => {});
form.oninput = ({ target: field }) => {
  apply(field);
  if (field.validity.valid) lasting.set(`setting:${field.id}`, field.value);
};

/** If one is wrong, takes the user to it. */
export function checkSettings() {
  const wrong = form.querySelector(":invalid");
  if (!wrong) return true;
  openDrawer("panel");
  wrong.focus();
  wrong.nextElementSibling.scrollIntoView({ block: "nearest" });
  return false;
}

export const systemPrompt = () => $("system").value.trim();

/** What is empty is left to the server. */
export function requestFields() {
  const number = (id) => ($(id).value ? $(id).valueAsNumber : undefined);
  return {
    temperature: number("temperature"),
    top_p: number("top-p"),
    max_tokens: number("max-tokens"),
    reasoning_effort: $("effort").value || undefined,
  };
}
