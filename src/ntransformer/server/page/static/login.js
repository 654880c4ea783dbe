// Asks for the API key, which is kept for this tab only.

import { clearAlert, showAlert } from "./alerts.js";
import { get } from "./api.js";
import { $, onSubmit } from "./dom.js";
import { session } from "./storage.js";

const WRONG = "That API key is wrong. Use the one that the server was given by --api-key or NTRANSFORMER_API_KEY.";

let unlocked = null;

function setLocked(isLocked) {
  $("login").hidden = !isLocked;
  $("composer").hidden = isLocked;
  $(isLocked ? "key" : "message").focus();
}

/** Resolves once the server has accepted a key. */
export function login() {
  if (session.get("key")) showAlert("key", "The server no longer accepts the API key that this tab had.");
  session.remove("key");
  setLocked(true);
  return new Promise((resolve) => (unlocked = resolve));
}

onSubmit($("login"), async () => {
  const key = $("key").value.trim();
  clearAlert("key");
  try {
    await get("v1/models", key);
  } catch (error) {
    showAlert("key", error.code === "invalid_api_key" ? WRONG : error.message);
    $("key").select();
    return;
  }
  session.set("key", key);
  $("key").value = "";
  setLocked(false);
  unlocked();
});
