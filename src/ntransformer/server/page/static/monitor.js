// Asks the server how it is, for as long as the page is seen.

import { clearAlert, showAlert } from "./alerts.js";
import { ApiError, get } from "./api.js";
import { login } from "./login.js";
import { clearSpeed, showSpeed } from "./speed.js";
import { showTiers } from "./tiers.js";

const PERIOD_MS = 1000;

export class Monitor {
  /** The latest answer, or null. */
  status = null;
  #wake = () => {};

  async run(models, answered) {
    document.addEventListener("visibilitychange", () => this.#wake());
    for (;;) {
      try {
        await this.#poll(models);
        answered();
      } catch (error) {
        if (!(error instanceof ApiError)) reportError(error);
        else if (await this.#fail(error)) continue;
      }
      await new Promise((resolve) => {
        this.#wake = resolve;
        if (!document.hidden) setTimeout(resolve, PERIOD_MS);
      });
    }
  }

  /** Asks now, since something has happened. */
  wake() {
    this.#wake();
  }

  async #poll(models) {
    const before = this.status, status = (this.status = await get("status?plan=true"));
    clearAlert("server");
    showSpeed(status);
    showTiers(status);
    if (!before || ["model", "loading", "context"].some((name) => before[name] !== status[name])) await models.refresh();
  }

  /** Says whether the cause has been removed. */
  async #fail(error) {
    const isLocked = error.code === "invalid_api_key";
    this.status = null;
    clearSpeed(isLocked ? "needs its key" : "not answering");
    showTiers(null);
    if (isLocked) {
      clearAlert("server");
      await login();
    } else showAlert("server", `${error.message} The page keeps trying.`);
    return isLocked;
  }
}
