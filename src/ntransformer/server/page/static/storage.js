// JSON values in the browser's storage. What it will not take waits in memory, and is tried again.

// The format's version is in each key, so a page never reads or overwrites another version's.
const PREFIX = "ntransformer:1:";

class Store extends EventTarget {
  #area = null;
  #unsaved = new Map();

  /** Fires "refusal" when `refusal` may have changed. */
  constructor(name) {
    super();
    try {
      this.#area = window[name];
    } catch {
      // Where site data is blocked, even looking throws.
    }
  }

  /** Why some value is in memory only: "full", "denied" or null. */
  refusal = null;

  /** Undefined if there is none, and null if it is damaged. */
  get(name) {
    const text = this.#unsaved.get(name) ?? this.#area?.getItem(PREFIX + name);
    try {
      return text ? JSON.parse(text) : undefined;
    } catch {
      return null;
    }
  }

  set(name, value) {
    this.#unsaved.set(name, JSON.stringify(value));
    this.#flush();
  }

  remove(...names) {
    for (const name of names) {
      this.#unsaved.delete(name);
      this.#area?.removeItem(PREFIX + name);
    }
    this.#flush();
  }

  names() {
    const keys = Object.keys(this.#area ?? {}).filter((key) => key.startsWith(PREFIX));
    return keys.map((key) => key.slice(PREFIX.length));
  }

  /** Calls back with the name of each value that another tab sets or removes. */
  watch(changed) {
    addEventListener("storage", ({ storageArea, key, newValue }) => {
      if (storageArea !== this.#area || !key?.startsWith(PREFIX)) return;
      changed(key.slice(PREFIX.length));
      if (newValue === null) this.#flush();
    });
  }

  #flush() {
    this.refusal = null;
    for (const [name, text] of this.#unsaved) {
      try {
        this.#area.setItem(PREFIX + name, text);
        this.#unsaved.delete(name);
      } catch (error) {
        this.refusal = error.name === "QuotaExceededError" ? "full" : "denied";
      }
    }
    this.dispatchEvent(new Event("refusal"));
  }
}

/** Shared by the tabs, and kept. */
export const lasting = new Store("localStorage");

/** This tab's. It outlives a reload, but not the tab. */
export const session = new Store("sessionStorage");
