// A chat is a tree of turns, each a question and its answer. An edit or a retry adds a sibling, so
// it overwrites nothing, and no turn is ever written by two tabs.

/** Not randomUUID, which a page on plain HTTP lacks. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Every field of a turn, as it starts. */
const BLANK = Object.freeze({
  id: "",
  chat: "",
  parent: "", // empty for a first turn
  created: 0,
  question: "",
  answer: "",
  reasoning: "",
  model: "",
  // Empty while it runs. Then "stop", "length", "context", "stopped", "too_long" or "failed".
  ending: "",
  error: "",
  dropped: 0, // the oldest turns that were not sent
  context: 0,
  used: 0, // tokens of the context, after this turn
  written: 0, // tokens of the reply. If 0, the server gave no counts and `used` is an estimate
  waitSeconds: 0,
  writeSeconds: 0,
});

export const isTurn = (value) => Object.keys(BLANK).every((name) => typeof value?.[name] === typeof BLANK[name]);

export class Chat {
  turns = new Map();
  name = "";
  /** The id of the last turn shown. */
  leaf = "";
  /** The reply that this tab is receiving. */
  reply = null;

  constructor(id = newId()) {
    this.id = id;
  }

  get updated() {
    return this.#newest()?.created ?? 0;
  }

  get title() {
    const opening = this.path()[0]?.question.slice(0, 400).trim().replace(/\s+/g, " ") ?? "";
    return this.name || [...opening].slice(0, 80).join("");
  }

  /** The turns down to one, by default those shown. */
  path(last = this.reply?.turn ?? this.turns.get(this.leaf) ?? this.#newest()) {
    const path = new Set();
    for (let turn = last; turn && !path.has(turn); turn = this.turns.get(turn.parent)) path.add(turn);
    return [...path].reverse();
  }

  children(parent) {
    const turns = [...this.turns.values()].filter((turn) => turn.parent === parent);
    return turns.sort((a, b) => a.created - b.created);
  }

  add(parent, question) {
    const created = Math.max(Date.now(), this.updated + 1);
    const turn = { ...BLANK, id: newId(), chat: this.id, parent, created, question };
    this.turns.set(turn.id, turn);
    this.leaf = turn.id;
    return turn;
  }

  /** Shows that version of a turn, and the latest of what followed it. */
  choose(turn) {
    this.leaf = this.#newest((each) => this.path(each).includes(turn))?.id;
  }

  #newest(test = () => true) {
    return [...this.turns.values()].sort((a, b) => b.created - a.created).find(test);
  }
}
