// The model picker.

import { get } from "./api.js";
import { $ } from "./dom.js";
import { lasting } from "./storage.js";

const picker = $("model");

export class Models {
  #listed = [];
  /** The last that each had: an unloaded model's is not listed. */
  #contexts = new Map();
  #wanted = lasting.get("setting:model");
  #changed;

  constructor(changed) {
    this.#changed = changed;
    picker.onchange = () => {
      lasting.set("setting:model", (this.#wanted = picker.value));
      changed();
    };
  }

  get chosen() {
    return picker.value || undefined;
  }

  /** 0 if it is not known. */
  context(name) {
    return this.#contexts.get(name) ?? 0;
  }

  async refresh() {
    const models = (await get("v1/models")).data;
    for (const { id, max_model_len: context } of models) if (context) this.#contexts.set(id, context);
    const listed = models.map(({ id, loaded }) => [id, loaded && models.length > 1 ? `${id} (loaded)` : id]);
    // Rebuilding would close the picker in the user's hand.
    if (JSON.stringify(listed) !== JSON.stringify(this.#listed)) {
      const named = (name) => models.find(({ id }) => id === name);
      const model = named(this.#wanted) ?? named(this.chosen) ?? models.find(({ loaded }) => loaded) ?? models[0];
      picker.replaceChildren(...listed.map(([id, label]) => new Option(label, id, false, id === model.id)));
      picker.disabled = !models.length;
      this.#listed = listed;
    }
    this.#changed();
  }
}
