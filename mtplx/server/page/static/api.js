// Requests to the server.

import * as storage from "./storage.js";

const KEY_ENTRY = "mtplx.key";
const GATEWAY_STATUSES = [502, 503, 504];
const TOO_LONG =
  "The conversation does not fit in the model's context window. " +
  "Shorten the message, or start a new chat.";

let key = storage.read(KEY_ENTRY, "sessionStorage") ?? "";

export const hasKey = () => key !== "";

export function setKey(text) {
  key = text.trim();
  storage.write(KEY_ENTRY, key, "sessionStorage");
}

/** `status` is the HTTP status, or 0 if the server was not reached. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isAboutConnection() {
    return this.status === 0 || this.status === 401;
  }
}

const unreachable = () => new ApiError(0, "The connection to the server was lost.");

async function errorOf(response) {
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  if (code === "context_length_exceeded") return new ApiError(response.status, TOO_LONG);
  if (!message && GATEWAY_STATUSES.includes(response.status)) return unreachable();
  return new ApiError(response.status, message ?? `The server answered ${response.status}.`);
}

async function request(path, options) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const headers = { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response) throw unreachable();
  if (!response.ok) throw await errorOf(response);
  return response;
}

export async function requestJson(path, options = {}) {
  const response = await request(path, options);
  return response.json().catch(() => Promise.reject(unreachable()));
}

/** Yields the chunks of a chat completion, and throws unless the stream reaches its end. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, return_drafts: true });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw unreachable();
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ApiError(500, chunk.error.message);
      yield chunk;
    }
  }
}
