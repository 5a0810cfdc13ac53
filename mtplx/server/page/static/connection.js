// Polls the server, says when it is gone, and asks for its API key.

import { hasKey, requestJson, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { clearNotice, showNotice } from "./notices.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 15_000;
const UNREACHABLE =
  "The server is not answering. Check that mtplx serve is running. This page reconnects by itself.";
const KEY_NEEDED = "This server needs an API key. Enter the one that it was started with.";
const KEY_WRONG = "That key is not right. Enter the one that the server was started with.";

/**
 * `stats` is null while the page is not connected. `task` is "reply" or "race" while this tab runs
 * one. The events are "update", after each poll, and "connect".
 */
export const server = Object.assign(new EventTarget(), { stats: null, models: [], task: null });

let latestPoll = 0;

function showKeyForm(isNeeded) {
  const form = byId("key-form");
  if (isNeeded) setText(byId("key-message"), hasKey() ? KEY_WRONG : KEY_NEEDED);
  if (form.hidden === !isNeeded) return;
  const hadFocus = form.contains(document.activeElement);
  form.hidden = !isNeeded;
  if (isNeeded) byId("key").focus();
  else if (hadFocus) byId("prompt").focus();
}

function problemOf(stats, error) {
  if (stats?.error) return `The engine has failed, so the server must be restarted. ${stats.error}`;
  if (!error || error.status === 401) return null;
  return error.status ? error.message : UNREACHABLE;
}

function update({ stats = null, models = server.models, error }) {
  const isNewlyConnected = stats && !server.stats;
  Object.assign(server, { stats, models });
  const problem = problemOf(stats, error);
  if (problem) showNotice("connection", problem);
  else clearNotice("connection");
  showKeyForm(error?.status === 401);
  setText(byId("connection"), stats ? `Connected · ${stats.backend}` : "Not connected");
  byId("connection").classList.toggle("live", Boolean(stats));
  server.dispatchEvent(new Event("update"));
  if (isNewlyConnected) server.dispatchEvent(new Event("connect"));
}

export async function poll() {
  const number = ++latestPoll;
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS) };
  const requests = [requestJson("stats", options), requestJson("v1/models", options)];
  const result = await Promise.all(requests).then(
    ([stats, list]) => ({ stats, models: list.data }),
    (error) => ({ error }),
  );
  if (number === latestPoll) update(result);
}

async function keepPolling() {
  if (!document.hidden && server.task !== "race") await poll();
  setTimeout(keepPolling, POLL_MS);
}

/** Says why a request failed. That message goes when the server is reached again, at the latest. */
export function showFailure(what, error) {
  if (error.isAboutConnection) update({ error });
  const cause = error.isAboutConnection ? "The page is not connected." : error.message;
  showNotice("request", `${what} ${cause}`);
}

export const clearFailure = () => clearNotice("request");

export function startConnection() {
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    setKey(byId("key").value);
    byId("key").value = "";
    poll();
  };
  server.addEventListener("connect", clearFailure);
  keepPolling();
}
