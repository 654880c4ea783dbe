// The list of chats, and the dialog that renames, downloads or deletes one.

import { $, button, make, onSubmit, setChildren, setText } from "./dom.js";
import { download } from "./download.js";
import { closeDrawer } from "./drawers.js";

export class ChatList {
  #rows = new Map();
  #chosen = null;

  constructor({ rename, remove }) {
    const closing = (act) => () => {
      $("options").close();
      act?.(this.#chosen);
    };
    onSubmit($("options-form"), closing((chat) => rename(chat, $("chat-name").value.trim())));
    $("delete").onclick = closing(remove);
    $("download").onclick = closing((chat) => download(chat.title, [chat]));
    $("cancel").onclick = closing();
  }

  show(chats, open) {
    this.#rows = new Map(chats.map((chat) => [chat, this.#rows.get(chat) ?? this.#row(chat)]));
    for (const [chat, row] of this.#rows) {
      const [link, options] = row.children, title = chat.title;
      setText(link, title);
      link.ariaCurrent = chat === open ? "page" : null;
      options.ariaLabel = `Options of ${title}`;
      row.classList.toggle("running", Boolean(chat.reply));
    }
    setChildren($("chats"), [...this.#rows.values()]);
  }

  #row(chat) {
    const link = make("a", { href: `#${chat.id}`, dir: "auto", onclick: () => closeDrawer("sidebar") });
    return make("li", {}, link, button("⋯", () => {
      this.#chosen = chat;
      $("chat-name").value = chat.title;
      $("options").showModal();
      $("chat-name").select();
    }));
  }
}
