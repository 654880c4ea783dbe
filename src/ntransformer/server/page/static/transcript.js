// The turns of the open chat.

import { $, setChildren } from "./dom.js";
import { TurnView } from "./turn-view.js";

export class Transcript {
  #views = new Map();
  #actions;

  constructor(actions) {
    this.#actions = actions;
  }

  show(chat, waiting) {
    const path = chat.path();
    this.#views = new Map(path.map(({ id }) => [id, this.#views.get(id) ?? new TurnView(this.#actions)]));
    for (const turn of path) this.showTurn(chat, turn, waiting);
    setChildren($("turns"), [...this.#views.values()].map((view) => view.element));
    $("welcome").hidden = path.length > 0;
  }

  showTurn(chat, turn, waiting) {
    this.view(turn)?.show(chat, turn, waiting);
  }

  view(turn) {
    return this.#views.get(turn.id);
  }
}
