// The message box, with a draft for each chat, and the gauge of the context.

import { clearAlert } from "./alerts.js";
import { $, onSubmit, setText, submitOnEnter } from "./dom.js";
import { count, tokens } from "./format.js";
import { session } from "./storage.js";

const field = $("message");

export class Composer {
  #chat = null;
  #draft = "";

  constructor({ canSend, send, stop }) {
    submitOnEnter(field);
    onSubmit($("composer"), () => {
      const text = field.value;
      this.focus();
      if (!text.trim() || !canSend()) return;
      this.text = "";
      send(text);
    });
    field.oninput = () => {
      clearAlert("message");
      this.#keep();
    };
    field.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
    $("stop").onclick = () => {
      stop();
      this.focus();
    };
  }

  get text() {
    return field.value;
  }

  set text(text) {
    field.value = text;
    this.#keep();
  }

  /** On a touch screen that would raise the keyboard over the reply. */
  focus() {
    if (!matchMedia("(pointer: coarse)").matches) field.focus();
  }

  /** `context` is 0 if it is not known yet. */
  show(chat, context) {
    // Chats that have no turn yet share a draft, since a reload does not keep their ids.
    const draft = `draft:${chat.turns.size ? chat.id : ""}`;
    if (chat !== this.#chat) field.value = session.get(draft) ?? "";
    [this.#chat, this.#draft] = [chat, draft];
    $("stop").hidden = !chat.reply;
    $("send").ariaDisabled = Boolean(chat.reply);

    const last = chat.path().findLast((turn) => turn.answer || turn.reasoning || turn === chat.reply?.turn);
    const used = Math.min(last?.used ?? 0, context), about = last && !last.written ? "~" : "";
    $("context-meter").value = context && used / context;
    $("context-meter").hidden = !context;
    setText($("context-text"), context ? `${about}${count(used)} of ${tokens(context)}` : "");
  }

  #keep() {
    if (field.value) session.set(this.#draft, field.value);
    else session.remove(this.#draft);
  }
}
