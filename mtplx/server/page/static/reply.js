// A reply as data, built from the chunks of a stream.

import { streamChat } from "./api.js";

/**
 * In each passage, `drafted` holds the [start, end] of every run of accepted draft tokens. `ending`
 * becomes the finish reason, or "context", "stopped" or "failed".
 */
export function newReply() {
  return {
    role: "assistant",
    model: "",
    reasoning: { text: "", drafted: [] },
    answer: { text: "", drafted: [] },
    ending: "unfinished",
    error: "",
    timings: null,
  };
}

export const isEmpty = (reply) => !reply.reasoning.text && !reply.answer.text;

/**
 * A round's deltas are followed by its raw text, split after the accepted draft tokens. The raw
 * text also has the reasoning markers, and white space that the deltas drop or send later.
 */
function markDrafted(passage, start, drafts, isAnswer) {
  const raw = drafts.drafted + drafts.verified;
  const added = passage.text.slice(start);
  const found = raw.includes(added) ? added : added.trimStart();
  const position = isAnswer ? raw.lastIndexOf(found) : raw.indexOf(found);
  const length = Math.min(found.length, drafts.drafted.length - position);
  if (position < 0 || length <= 0) return;
  const first = passage.text.length - found.length;
  passage.drafted.push([first, first + length]);
}

export const lengthsOf = (reply) => ({
  reasoning: reply.reasoning.text.length,
  answer: reply.answer.text.length,
});

/** Streams the reply to `request` into `reply`, and gives `onRound` each round's token count. */
export async function receive(reply, request, signal, onRound) {
  let lengths = lengthsOf(reply);
  for await (const { model, choices, drafts, timings } of streamChat(request, signal)) {
    const { delta, finish_reason: reason } = choices[0];
    reply.model = model;
    reply.reasoning.text += delta.reasoning_content ?? "";
    reply.answer.text += delta.content ?? "";
    reply.ending = reason ?? reply.ending;
    reply.timings = timings ?? reply.timings;
    if (drafts) {
      markDrafted(reply.reasoning, lengths.reasoning, drafts, false);
      markDrafted(reply.answer, lengths.answer, drafts, true);
      lengths = lengthsOf(reply);
      onRound(drafts.tokens);
    }
  }
}
