// Markdown to elements. HTML in it stays text, nothing in it is fetched, and the result is sanitized.

import { copyButton } from "./clipboard.js";
import { make } from "./dom.js";
import hljs from "./vendor/highlight.min.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";
import DOMPurify from "./vendor/purify.es.mjs";

const LINK = /^(?:https?:\/\/|mailto:)/i;
/** Some grammars take quadratic time on a long word or line. Past a limit, code has no colours. */
const MOST_HIGHLIGHTED = 50_000, TOO_LONG = /\w{200}|^.{2000}/m;
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["start"],
  ALLOWED_URI_REGEXP: LINK,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, breaks: true, linkify: true, highlight });
const { rules } = parser.renderer, { escapeHtml } = parser.utils;
parser.validateLink = (url) => LINK.test(url);
// Or main.py would be a site in Paraguay.
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });

// Models break a table cell's lines with this tag, since Markdown has no other way.
parser.inline.ruler.push("br", (state, silent) => {
  const tag = /^<br ?\/?>/.exec(state.src.slice(state.pos, Math.min(state.posMax, state.pos + "<br />".length)));
  if (!tag) return false;
  if (!silent) state.push("hardbreak", "br", 0);
  state.pos += tag[0].length;
  return true;
});

// An image's address could carry the chat away, so it is a link, for the user to follow or not.
rules.image = (tokens, index) => {
  const token = tokens[index], address = token.attrGet("src");
  return `<a href="${escapeHtml(address)}">Image: ${escapeHtml(token.content || address)}</a>`;
};

// The page's policy allows no style attribute.
rules.th_open = rules.td_open = (tokens, index) => {
  const token = tokens[index], side = token.attrGet("style")?.split(":")[1];
  return side ? `<${token.tag} class="${side}">` : `<${token.tag}>`;
};

function highlight(code, language) {
  const isSmall = code.length <= MOST_HIGHLIGHTED && !TOO_LONG.test(code);
  return isSmall && hljs.getLanguage(language) ? hljs.highlight(code, { language, ignoreIllegals: true }).value : "";
}

/** The top-level blocks of a text, each with its tokens and the range of its lines. */
export function parse(text) {
  const environment = {}, blocks = [];
  for (const token of parser.parse(text, environment)) {
    if (token.level === 0 && token.nesting >= 0) blocks.push({ lines: token.map, tokens: [] });
    blocks.at(-1).tokens.push(token);
  }
  return { blocks, hasDefinitions: Boolean(environment.references) };
}

export function render(block) {
  const fragment = DOMPurify.sanitize(parser.renderer.render(block.tokens, parser.options, {}), ALLOWED);
  const element = make("div", { dir: "auto" }, fragment);
  for (const link of element.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const table of element.querySelectorAll("table")) wrap(table, make("div", { className: "table", tabIndex: 0 }));
  for (const pre of element.querySelectorAll("pre")) {
    const language = /^language-(.{1,30})/.exec(pre.firstChild.className)?.[1] ?? "";
    const copy = copyButton("Copy the code", () => pre.textContent.replace(/\n$/, ""));
    const bar = make("div", { className: "code-bar" }, make("span", {}, language), copy);
    wrap(Object.assign(pre, { tabIndex: 0 }), make("div", { className: "code", dir: "ltr" }, bar));
  }
  return element;
}

function wrap(element, wrapper) {
  element.replaceWith(wrapper);
  wrapper.append(element);
}
