// Times one prompt without and with speculation.

import { requestJson } from "./api.js";
import { clearFailure, poll, server, showFailure } from "./connection.js";
import { byId, element } from "./dom.js";
import { count, times } from "./format.js";
import { renderingDone } from "./markdown.js";
import { showNotice } from "./notices.js";
import { hideReplay, showReplay, startReplay } from "./replay.js";
import { lengthsOf, newReply, receive } from "./reply.js";
import { requestFor } from "./settings.js";

const WARM_UP = { messages: [{ role: "user", content: "Hello" }], max_tokens: 8 };
const SETTLE_MS = 500;

let controller = null;

function say(...lines) {
  byId("verdict").replaceChildren(...lines);
}

const line = (text, className = "") => element("p", { className }, text);

/** One run, with the time at which each round's text arrived. Nothing is drawn meanwhile. */
async function time(request) {
  const run = { reply: newReply(), rounds: [] };
  const started = performance.now();
  await receive(run.reply, request, controller.signal, () => {
    run.rounds.push({ time: performance.now() - started, ...lengthsOf(run.reply) });
  });
  run.time = performance.now() - started;
  return run;
}

const isBusy = (stats) => stats.requests_running + stats.requests_waiting > 0;

/** A request still counts as running for a moment after its last token. */
async function settledStats() {
  const stats = await requestJson("stats");
  if (!isBusy(stats)) return stats;
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  return requestJson("stats");
}

/** Whether the server has worked for anyone else between two readings of /stats. */
function wasShared(before, after, runs) {
  const own = runs.reduce((sum, run) => sum + run.reply.timings.predicted_n, 0);
  const all = after.total.generated_tokens - before.total.generated_tokens;
  return all !== own || isBusy(after);
}

async function measure() {
  const request = {
    seed: crypto.getRandomValues(new Uint32Array(1))[0],
    ...requestFor([{ role: "user", content: byId("race-prompt").value }]),
    max_tokens: Number(byId("race-tokens").value),
    cache_prompt: false, // this also keeps each reply out of the other's n-gram drafts
  };
  const plainRequest = { ...request, speculative: { mode: "ar" } };
  const isServerPlain = server.stats?.generation_mode === "ar";
  const draftingRequest = isServerPlain ? { ...request, speculative: { mode: "auto" } } : request;

  say(line("Warming up…", "working"));
  await renderingDone();
  await time({ ...plainRequest, ...WARM_UP });
  await time({ ...draftingRequest, ...WARM_UP });
  const before = await settledStats();
  say(line("Timing run 1 of 2, without speculation…", "working"));
  const plain = await time(plainRequest);
  say(line("Timing run 2 of 2, with speculation…", "working"));
  const drafting = await time(draftingRequest);
  const isShared = wasShared(before, await settledStats(), [plain, drafting]);
  return { plain, drafting, isShared, seed: request.seed };
}

function wordsVerdict(...replies) {
  const [first, second] = replies.map((reply) => [...reply.reasoning.text, ...reply.answer.text]);
  const difference = first.findIndex((character, index) => character !== second[index]);
  if (difference < 0 && first.length === second.length) return line("The words are the same.");
  const shared = count(difference < 0 ? first.length : difference, "character");
  const causes = "Probabilistic draft sampling does that, and so can a near tie on a GPU.";
  return line(`The words differ after ${shared}. ${causes}`, "ending");
}

function showVerdict({ plain, drafting, isShared, seed }) {
  const ratio = plain.time / drafting.time;
  const loss = ratio < 1 ? ", which is slower" : "";
  const headline = `${times(ratio)} as fast with speculation${loss}`;
  const lines = [line(headline, "headline"), wordsVerdict(plain.reply, drafting.reply)];
  if (isShared) {
    lines.push(line("The server had other requests, so this race was not fair.", "ending"));
  }
  if (!drafting.reply.timings.draft_n) {
    lines.push(line("No draft tokens were proposed, so both runs decoded plainly.", "ending"));
  }
  const method =
    `Two runs of ${plain.reply.model} with seed ${seed}, ` +
    "timed one after the other from request to last token, and replayed on one clock.";
  say(...lines, line(method, "muted"));
}

function setRunning(isRunning) {
  const [shown, hidden] = isRunning ? ["race-stop", "race-start"] : ["race-start", "race-stop"];
  const hadFocus = document.activeElement === byId(hidden);
  byId(shown).hidden = false;
  byId(hidden).hidden = true;
  if (hadFocus) byId(shown).focus({ preventScroll: true });
  server.task = isRunning ? "race" : null;
}

async function race() {
  controller = new AbortController();
  clearFailure();
  hideReplay();
  setRunning(true);
  try {
    const result = await measure();
    clearFailure();
    showVerdict(result);
    showReplay({ "Without speculation": result.plain, "With speculation": result.drafting });
  } catch (error) {
    say();
    clearFailure();
    if (controller.signal.aborted) say(line("The race was stopped.", "muted"));
    else showFailure("The race did not finish.", error);
  }
  setRunning(false);
  poll();
}

export function startRace() {
  startReplay();
  byId("race-stop").onclick = () => controller.abort();
  byId("race-form").oninput = clearFailure;
  byId("race-form").onsubmit = (event) => {
    event.preventDefault();
    if (!server.task) race();
    else if (server.task === "reply") showNotice("request", "Wait for the chat's reply to end.");
  };
}
