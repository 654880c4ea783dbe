// Fills one turn with the server's reply, leaving out the oldest turns if the chat does not fit.

import { ApiError, complete } from "./api.js";

const TOO_LONG = ["context_length_exceeded", "body_too_large"];
/** Old turns give way to a reply of this many tokens, or of a quarter of the context. */
const REPLY_ROOM = 512;
/** For the gauge alone, until the server gives its counts. */
const CHARACTERS_A_TOKEN = 4;

/** The turns before one that the model may see: those with an answer. */
export const history = (chat, turn) => chat.path(turn).slice(0, -1).filter((each) => each.answer);

export class Reply {
  #control = new AbortController();
  #history;

  /** If the turn has the start of an answer, the model goes on from there. */
  constructor(chat, turn) {
    this.turn = turn;
    this.#history = history(chat, turn);
  }

  stop() {
    this.#control.abort();
  }

  /**
   * `fields` go into the request as they are. `replaced` is the turn that this is a new try at.
   * Never rejects: the turn tells how it ended.
   */
  async run({ system, fields, models, replaced }, changed) {
    const turn = this.turn;
    turn.model = fields.model ?? "";
    turn.context = models.context(turn.model);
    this.#makeRoom(replaced);
    try {
      const finish = await this.#request(system, fields, changed);
      // A model that had to be loaded has only now told its context.
      if (!turn.context || finish === "length") await models.refresh().catch(() => {});
      turn.context = models.context(turn.model) || turn.context;
      turn.ending = finish !== "length" ? "stop" : turn.context && turn.used >= turn.context ? "context" : "length";
    } catch (error) {
      if (this.#control.signal.aborted) turn.ending = "stopped";
      else {
        turn.ending = TOO_LONG.includes(error.code) ? "too_long" : "failed";
        turn.error = error instanceof ApiError ? error.message : "The server's reply could not be read.";
        turn.dropped = turn.answer ? turn.dropped : 0;
        this.stop();
      }
    }
  }

  /** A cut stays where it is for as long as it can, since moving it loses the server's KV. */
  #makeRoom(replaced) {
    const turn = this.turn, last = replaced?.ending === "context" ? replaced : this.#history.at(-1);
    const isAlike = last?.model === turn.model && last.context >= turn.context;
    turn.dropped = isAlike ? Math.min(last.dropped, this.#history.length) : 0;
    const room = Math.min(REPLY_ROOM, turn.context / 4);
    if (last && turn.context && last.used + room > turn.context) this.#dropHalf();
  }

  #dropHalf() {
    this.turn.dropped += Math.ceil((this.#history.length - this.turn.dropped) / 2);
  }

  /** The refusal may come inside the stream, if that began while the model was loading. */
  async #request(system, fields, changed) {
    const turn = this.turn, began = performance.now();
    for (; ; this.#dropHalf()) {
      const kept = this.#history.slice(turn.dropped);
      const messages = [...(system ? [{ role: "system", content: system }] : []), ...[...kept, turn].flatMap(asMessages)];
      turn.used = this.#estimate(messages);
      const request = { ...fields, messages, continue_final_message: Boolean(turn.answer) || undefined };
      try {
        return await this.#read(complete(request, this.#control.signal), began, changed);
      } catch (error) {
        if (!TOO_LONG.includes(error.code) || !kept.length) throw error;
      }
    }
  }

  #estimate(messages) {
    const turn = this.turn, last = this.#history.at(-1);
    const guess = (...texts) => Math.ceil(texts.join("").length / CHARACTERS_A_TOKEN);
    if (last?.dropped === turn.dropped) return last.used + guess(turn.question, turn.answer);
    return guess(...messages.map((message) => message.content));
  }

  async #read(chunks, began, changed) {
    const turn = this.turn;
    let finish = null, first = 0;
    changed();
    for await (const { usage, choices } of chunks) {
      const { content, reasoning_content: reasoning } = choices?.[0]?.delta ?? {};
      finish = choices?.[0]?.finish_reason ?? finish;
      if (content || reasoning) {
        first ||= performance.now();
        turn.answer += content ?? "";
        turn.reasoning += reasoning ?? "";
        turn.used += 1;
      }
      if (usage) {
        const now = performance.now();
        turn.used = usage.prompt_tokens + usage.completion_tokens;
        turn.written = usage.completion_tokens;
        turn.waitSeconds = ((first || now) - began) / 1000;
        turn.writeSeconds = (now - (first || now)) / 1000;
      }
      changed();
    }
    return finish;
  }
}

/** Reasoning goes back too: where the template keeps it, the server can then reuse its KV. */
function asMessages({ question, answer, reasoning }) {
  const reply = { role: "assistant", content: answer, reasoning_content: reasoning || undefined };
  return [{ role: "user", content: question }, ...(answer ? [reply] : [])];
}
