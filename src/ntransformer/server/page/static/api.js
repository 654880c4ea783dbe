// Calls the server. Every failure becomes an ApiError, whose message is fit to show.

import { session } from "./storage.js";

const PATIENCE_MS = 5000;

export class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

const unreachable = () =>
  new ApiError("unreachable", "The server is not answering. Check that ntransformer serve is still running.");

/** A header's value is bytes, and the server compares them with the key's UTF-8. */
function authorization(key) {
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

async function call(path, key, options) {
  const headers = { "Content-Type": "application/json", ...authorization(key) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => null);
  if (!response) throw unreachable();
  if (response.ok) return response;
  // A proxy's refusal is seldom JSON.
  const error = (await response.json().catch(() => null))?.error;
  if (response.status === 401) throw new ApiError("invalid_api_key", "The server did not accept the API key.");
  if (error?.message) throw new ApiError(error.code, error.message);
  if (response.status === 413) throw new ApiError("body_too_large", "A proxy refused the request as too large.");
  throw new ApiError("unreachable", `The server is not answering: what stands before it gave HTTP ${response.status}.`);
}

export async function get(path, key = session.get("key")) {
  const response = await call(path, key, { signal: AbortSignal.timeout(PATIENCE_MS) });
  return response.json().catch(() => Promise.reject(unreachable()));
}

/** The chunks of a chat completion. */
export async function* complete(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", session.get("key"), { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  for (let rest = "", part; !(part = await read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("unreachable", "The connection to the server was lost before the reply ended.");
}
