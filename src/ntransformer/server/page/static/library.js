// All chats, kept in step with the storage and so with the other tabs. A turn is stored as
// "turn:ID", and a chat's name and leaf as "chat:ID".

import { Chat, isTurn } from "./chat.js";
import { lasting } from "./storage.js";

export class Library {
  #chats = new Map();
  /** How many stored turns could not be read. They are left as they are. */
  damaged = 0;

  /** `changed` is called when another tab has changed something. */
  constructor(changed) {
    for (const name of lasting.names()) this.#read(name);
    lasting.watch((name) => {
      this.#read(name);
      changed();
    });
  }

  /** Empty, if the id is new. */
  chat(id) {
    if (!this.#chats.has(id)) this.#chats.set(id, new Chat(id));
    return this.#chats.get(id);
  }

  /** The latest first. */
  list() {
    return [...this.#chats.values()].filter((chat) => chat.turns.size).sort((a, b) => b.updated - a.updated);
  }

  save(chat) {
    lasting.set(`chat:${chat.id}`, { name: chat.name, leaf: chat.leaf });
  }

  saveTurn(turn) {
    if (this.chat(turn.chat).turns.has(turn.id)) lasting.set(`turn:${turn.id}`, turn);
  }

  removeTurn(turn) {
    const chat = this.chat(turn.chat);
    chat.turns.delete(turn.id);
    lasting.remove(`turn:${turn.id}`);
    if (chat.leaf === turn.id) chat.leaf = turn.parent;
    if (chat.turns.size) this.save(chat);
    else this.remove(chat);
  }

  remove(chat) {
    const names = [...chat.turns.keys()].map((id) => `turn:${id}`);
    chat.turns.clear();
    chat.name = "";
    chat.reply?.stop();
    lasting.remove(`chat:${chat.id}`, ...names);
  }

  #read(name) {
    const [kind, id] = name.split(":"), value = lasting.get(name);
    if (kind === "chat") {
      const chat = this.chat(id);
      chat.name = String(value?.name ?? "");
      if (!chat.reply) chat.leaf = value?.leaf;
    } else if (kind === "turn" && value === undefined) {
      for (const chat of this.#chats.values()) {
        chat.turns.delete(id);
        if (chat.reply?.turn.id === id) chat.reply.stop();
      }
    } else if (kind === "turn") {
      if (isTurn(value)) this.chat(value.chat).turns.set(id, value);
      else this.damaged += 1;
    }
  }
}
