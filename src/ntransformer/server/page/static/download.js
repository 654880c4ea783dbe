// Saves chats as a Markdown file.

import { make } from "./dom.js";

export function download(name, chats) {
  const turn = ({ question, answer, model }) => `## You\n\n${question}\n\n## ${model || "Model"}\n\n${answer}\n\n`;
  const text = chats.map((chat) => `# ${chat.title}\n\n${chat.path().map(turn).join("")}`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  make("a", { href, download: `${name}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
