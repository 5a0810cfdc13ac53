// Asks the server to render Markdown. That takes time from decoding, so texts go one at a time.

import { requestJson } from "./api.js";
import { server } from "./connection.js";

// While a reply streams, each request is followed by a pause this many times as long as it took.
const PAUSE_FACTOR = 50;
const MIN_PAUSE_MS = 400;

const waiting = new Set();
let working = null;
let pausedUntil = 0;
let lastDuration = 0;

/** One slow request alone is not counted, since the server loads its libraries on first use. */
function pauseAfter(duration) {
  const pause = Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * Math.min(duration, lastDuration));
  pausedUntil = performance.now() + pause;
  lastDuration = duration;
}

/** Returns whether the server was reached. */
async function renderOne(view) {
  const source = view.source();
  const started = performance.now();
  try {
    const { html } = await requestJson("markdown", { method: "POST", body: source });
    view.showRendered(source, html);
  } catch (error) {
    if (error.status === 413) view.showTooLong();
    else if (error.isAboutConnection) waiting.add(view);
    else console.error(error); // the text stays as it is, unformatted
    return !error.isAboutConnection;
  }
  pauseAfter(performance.now() - started);
  return true;
}

/** The view that asked last goes first, since that is the one at the end of the conversation. */
function nextView() {
  if (!server.stats || server.task === "race" || document.hidden) return undefined;
  const isPaused = performance.now() < pausedUntil;
  return [...waiting].findLast((view) => !(view.isStreaming && isPaused));
}

async function work() {
  for (let view = nextView(); view; view = nextView()) {
    waiting.delete(view);
    if (!(await renderOne(view))) return;
  }
}

function resume() {
  working ??= work().finally(() => (working = null));
}

export function renderSoon(view) {
  waiting.add(view);
  queueMicrotask(resume);
}

/** Resolves when no request is under way. */
export const renderingDone = () => working;

server.addEventListener("update", resume);
document.addEventListener("visibilitychange", resume);
