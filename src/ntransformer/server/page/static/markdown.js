// Shows a Markdown text that grows. Only its last blocks are parsed again, so a token costs about
// the same late in a long reply as early, and what is above keeps its selection.

import { make } from "./dom.js";
import { parse, render } from "./markup.js";

/** More text can change the last block, or join it to the one before, as "2" does on becoming "2.". */
const OPEN_BLOCKS = 2;

export class Markdown {
  element = make("div", { className: "markdown" });
  #text = "";
  #settledLength = 0;
  #open = [];
  #hasDefinitions = false;

  show(text, isFinal) {
    if (text !== this.#text) this.#update(text);
    // A link's definition reaches across blocks, so such a text is read once more, whole.
    if (isFinal && this.#hasDefinitions) {
      this.#update("");
      this.#update(text);
      this.#hasDefinitions = false;
    }
  }

  #update(text) {
    if (!text.startsWith(this.#text)) {
      this.element.replaceChildren();
      this.#settledLength = 0;
      this.#open = [];
    }
    this.#text = text;
    const tail = text.slice(this.#settledLength), { blocks, hasDefinitions } = parse(tail);
    const starts = [0, ...Array.from(tail.matchAll(/\r\n?|\n/g), (end) => end.index + end[0].length)];
    this.#hasDefinitions ||= hasDefinitions;

    const before = this.#open;
    const shown = blocks.map((block, index) => {
      const source = tail.slice(starts[block.lines[0]], starts[block.lines[1]]), old = before[index];
      if (old?.source === source) return old;
      const element = render(block);
      if (old) old.element.replaceWith(element);
      else this.element.append(element);
      return { source, element };
    });
    for (const gone of before.slice(blocks.length)) gone.element.remove();

    const settled = Math.max(0, blocks.length - OPEN_BLOCKS);
    if (settled) this.#settledLength += starts[blocks[settled].lines[0]];
    this.#open = shown.slice(settled);
  }
}
