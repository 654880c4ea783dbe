// Joins the parts: what each action does to the chats, and when the page is drawn.

import { announce, clearAlert, showAlert } from "./alerts.js";
import { ChatList } from "./chat-list.js";
import { newId } from "./chat.js";
import { Composer } from "./composer.js";
import { $ } from "./dom.js";
import { download } from "./download.js";
import { follow, keepUp, stay } from "./follow.js";
import { Library } from "./library.js";
import { Models } from "./models.js";
import { Monitor } from "./monitor.js";
import { paced, throttled } from "./pace.js";
import { Reply } from "./reply.js";
import { checkSettings, requestFields, systemPrompt } from "./settings.js";
import { lasting } from "./storage.js";
import { Transcript } from "./transcript.js";

const SAVE_MS = 1000;
const REFUSALS = {
  full: "This browser's storage is full, so the latest changes will go when this tab does. Delete an old chat to make room.",
  denied: "This browser does not let the page store anything, so chats and settings will go when this tab does.",
};

let chat;
const library = new Library(paced(draw));
const models = new Models(draw);
const monitor = new Monitor();
const composer = new Composer({ canSend, send, stop: () => chat.reply?.stop() });
const transcript = new Transcript({
  ask: (turn, question) => canSend() && answer(chat.add(turn.parent, question), turn),
  resume(turn) {
    if (!canSend()) return;
    const start = { answer: turn.answer, reasoning: turn.reasoning };
    answer(Object.assign(chat.add(turn.parent, turn.question), start), turn);
  },
  choose(turn, step) {
    chat.choose(turn);
    library.save(chat);
    stay();
    draw();
    transcript.view(turn).focusStep(step);
  },
});
const list = new ChatList({
  rename(chosen, name) {
    chosen.name = name;
    library.save(chosen);
    draw();
  },
  remove(chosen) {
    library.remove(chosen);
    if (chosen === chat) history.replaceState(null, "", location.pathname + location.search);
    open();
  },
});

function waiting() {
  const { model, loading, loading_share: share } = monitor.status ?? {}, wanted = chat.reply?.turn.model;
  if (loading === wanted) return `Loading ${loading}… ${share ? `${Math.floor(100 * share)}%` : ""}`;
  return model === wanted ? "Reading the prompt…" : "Waiting for the model…";
}

function draw() {
  list.show(library.list(), chat);
  transcript.show(chat, waiting());
  composer.show(chat, models.context(models.chosen));
  document.title = [chat.title || models.chosen, "NTransformer"].filter(Boolean).join(" · ");
  keepUp();
}

const drawReply = paced(() => {
  if (!chat.reply) return;
  transcript.showTurn(chat, chat.reply.turn, waiting());
  composer.show(chat, models.context(models.chosen));
  keepUp();
});

/** The address names the open chat, so Back, a reload and a second tab all work. */
function open() {
  const before = chat;
  chat = library.chat(/^#(\w+)$/.exec(location.hash)?.[1] ?? newId());
  draw();
  if (chat === before) return;
  clearAlert("message");
  follow();
}

function canSend() {
  return !chat.reply && checkSettings();
}

async function send(question) {
  const own = chat, turn = chat.add(chat.path().at(-1)?.id ?? "", question);
  history.replaceState(null, "", `#${chat.id}`);
  await answer(turn);
  // It is of more use back in the box, where it can be shortened, unless that would replace a draft.
  if (turn.ending !== "too_long" || own !== chat || composer.text) return;
  library.removeTurn(turn);
  draw();
  composer.text = question;
  const subject = systemPrompt() ? "With the system prompt, this message" : "This message";
  showAlert("message", `${subject} is too long, and was not sent. ${turn.error}`);
}

/** The reply goes on if another chat is opened meanwhile. */
async function answer(turn, replaced) {
  const own = chat, save = () => library.saveTurn(turn), saveSoon = throttled(save, SAVE_MS);
  const isFailedTry = replaced?.ending && replaced.question === turn.question && !replaced.answer && !replaced.reasoning;
  const request = { system: systemPrompt(), fields: { ...requestFields(), model: models.chosen }, models, replaced };
  own.reply = new Reply(own, turn);
  const ended = own.reply.run(request, () => {
    saveSoon();
    drawReply();
  });
  save();
  library.save(own);
  if (isFailedTry && !own.children(replaced.id).length) library.removeTurn(replaced);
  addEventListener("pagehide", save);
  clearAlert("message");
  announce("");
  draw();
  follow();
  composer.focus();

  await ended;
  removeEventListener("pagehide", save);
  own.reply = null;
  own.choose(turn); // another tab may have gone on from it
  save();
  draw();
  announce(turn.error || "The reply has ended.");
  monitor.wake();
}

lasting.addEventListener("refusal", () => {
  const actions = { "Download the chats": () => download("chats", library.list()) };
  if (lasting.refusal) showAlert("storage", REFUSALS[lasting.refusal], actions);
  else clearAlert("storage");
});
addEventListener("beforeunload", (event) => {
  if (lasting.refusal && library.list().length) event.preventDefault();
});
if (library.damaged) {
  const text = `Some stored messages are damaged and cannot be shown: ${library.damaged}. They were left as they are.`;
  showAlert("damage", text, { Dismiss: () => clearAlert("damage") });
}

$("new-chat").onclick = () => {
  if (chat.turns.size) history.pushState(null, "", location.pathname + location.search);
  open();
  composer.focus();
};
addEventListener("hashchange", open);
open();
monitor.run(models, drawReply);
