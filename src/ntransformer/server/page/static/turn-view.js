// One turn on the page: the question, the reasoning, the answer, how it ended, and their buttons.

import { copyButton } from "./clipboard.js";
import { button, make, onSubmit, setText, submitOnEnter } from "./dom.js";
import { stay } from "./follow.js";
import { count, rate, tokens } from "./format.js";
import { Markdown } from "./markdown.js";
import { history } from "./reply.js";

export class TurnView {
  #chat;
  #turn;
  #actions;
  #answer = new Markdown();
  #reasoning = new Markdown();
  #parts;

  /** `actions` has `ask(turn, question)`, `resume(turn)` and `choose(turn)`. */
  constructor(actions) {
    this.#actions = actions;
    const step = (by) => () => {
      const versions = this.#chat.children(this.#turn.parent);
      actions.choose(versions.at((versions.indexOf(this.#turn) + by) % versions.length), by);
    };
    const parts = (this.#parts = {
      question: make("div", { className: "question", dir: "auto" }),
      edit: button("Edit", () => this.#edit()),
      previous: button("‹", step(-1), { ariaLabel: "Previous version" }),
      version: make("span", {}),
      next: button("›", step(1), { ariaLabel: "Next version" }),
      notice: make("p", { className: "notice" }),
      summary: make("summary", { onclick: () => this.#chat.reply || stay() }),
      ending: make("p", {}),
      copy: copyButton("Copy the reply", () => this.#turn.answer),
      retry: button("Retry", () => actions.ask(this.#turn, this.#turn.question)),
      resume: button("Continue", () => actions.resume(this.#turn)),
      facts: make("span", { className: "facts" }),
    });
    const row = (...children) => make("div", { className: "actions" }, ...children);
    parts.versions = make("span", { className: "versions" }, parts.previous, parts.version, parts.next);
    parts.user = make("div", { className: "user" }, parts.question,
      row(parts.versions, copyButton("Copy the message", () => this.#turn.question), parts.edit));
    parts.thought = make("details", { className: "thought", ontoggle: () => this.#showReasoning() },
      parts.summary, this.#reasoning.element);
    parts.row = row(parts.copy, parts.retry, parts.resume, parts.facts);
    this.#answer.element.classList.add("answer");
    this.element = make("article", { className: "turn" }, parts.user, parts.notice,
      make("div", { className: "assistant" }, parts.thought, this.#answer.element, parts.ending, parts.row));
  }

  /** `waiting` says what a reply that has not begun is waiting for. */
  show(chat, turn, waiting) {
    [this.#chat, this.#turn] = [chat, turn];
    const parts = this.#parts, isRunning = this.#isRunning(), earlier = history(chat, turn);
    this.element.ariaBusy = isRunning;
    setText(parts.question, turn.question);

    const versions = chat.children(turn.parent);
    parts.versions.hidden = versions.length < 2;
    setText(parts.version, `${versions.indexOf(turn) + 1} / ${versions.length}`);

    parts.notice.hidden = turn.dropped <= (earlier.at(-1)?.dropped ?? 0);
    setText(parts.notice, parts.notice.hidden ? "" :
      `The chat has outgrown the context: dropped its oldest ${count(2 * turn.dropped)} messages. ` +
      "They stay here, but the model no longer sees them.");

    parts.thought.hidden = !turn.reasoning;
    const isThinking = parts.summary.classList.toggle("waiting", isRunning && !turn.answer);
    setText(parts.summary, isThinking ? "Thinking…" : "Reasoning");
    this.#showReasoning();
    this.#answer.show(turn.answer, !isRunning);

    const canDrop = turn.dropped < earlier.length;
    const [kind, words] = isRunning ? ["waiting", turn.answer || turn.reasoning ? "" : waiting] : ending(turn, canDrop);
    parts.ending.className = `ending ${kind}`;
    parts.ending.hidden = !words;
    setText(parts.ending, words);

    parts.row.hidden = isRunning;
    parts.copy.hidden = !turn.answer;
    parts.resume.hidden = !turn.answer || turn.ending === "stop" || (turn.ending === "context" && !canDrop);
    setText(parts.facts, facts(turn));
    for (const name of ["edit", "previous", "next", "retry", "resume"]) parts[name].disabled = Boolean(chat.reply);
  }

  focusStep(by) {
    this.#parts[by < 0 ? "previous" : "next"].focus();
  }

  #isRunning() {
    return this.#chat.reply?.turn === this.#turn;
  }

  #showReasoning() {
    if (this.#parts.thought.open) this.#reasoning.show(this.#turn.reasoning, !this.#isRunning());
  }

  #edit() {
    const { user, edit } = this.#parts;
    const field = make("textarea", { value: this.#turn.question, dir: "auto", ariaLabel: "Edit the message" });
    const close = () => {
      form.replaceWith(user);
      edit.focus();
    };
    const form = make("form", { className: "editor box" }, field,
      button("Cancel", close, { className: "" }), make("button", { className: "primary" }, "Save and send"));
    form.onkeydown = (event) => event.key === "Escape" && !event.isComposing && close();
    submitOnEnter(field);
    onSubmit(form, () => field.value.trim() && this.#actions.ask(this.#turn, field.value));
    stay();
    user.replaceWith(form);
    field.focus();
  }
}

function ending(turn, canDrop) {
  switch (turn.ending) {
    case "stop":
      return ["", turn.answer.trim() ? "" : "The model ended its turn without an answer."];
    case "stopped":
      return ["", "Stopped."];
    case "length":
      return ["cut", `The reply was cut at the limit of ${tokens(turn.written)}.`];
    case "context": {
      const remedy = canDrop
        ? `${turn.answer ? "Continue" : "Retry"} drops older messages to make room.`
        : "Ask for less, or start the server with a larger --ctx-size.";
      return ["cut", `The reply was cut because the context of ${tokens(turn.context)} is full. ${remedy}`];
    }
    case "":
      return ["cut", "This reply is unfinished: its page was closed, or another tab is still receiving it."];
    default:
      return ["fault", turn.error];
  }
}

function facts({ model, written, waitSeconds, writeSeconds }) {
  if (!written) return model;
  const speed = written > 1 && writeSeconds > 0 && `${rate((written - 1) / writeSeconds)} tok/s`;
  return [model, tokens(written), speed, `first after ${waitSeconds.toFixed(1)} s`].filter(Boolean).join(" · ");
}
