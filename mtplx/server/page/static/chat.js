// The open conversation, and the box in which messages are written.

import { clearFailure, server, showFailure } from "./connection.js";
import * as store from "./conversations.js";
import { button, byId, setText } from "./dom.js";
import { Exchange } from "./exchange.js";
import { follow, startFollowing } from "./follow.js";
import { endingOf, ReplyView, UserView } from "./message-view.js";
import { clearNotice, showNotice } from "./notices.js";
import { isEmpty } from "./reply.js";

// Drawing takes processor time from the model, so it is not done for every round.
const REDRAW_MS = 100;
const DAMAGED =
  "This conversation is damaged, or was stored by a newer mtplx. It has been left as it is.";

/** Sends "change" when another conversation is opened, or the open one gets another id. */
export const chat = Object.assign(new EventTarget(), { conversation: null });

const prompt = byId("prompt");
const views = new WeakMap(); // by message
let running = null; // the exchange that is under way, and its conversation

function viewOf(message) {
  if (!views.has(message)) {
    const isUsers = message.role === "user";
    views.set(message, isUsers ? new UserView(message) : new ReplyView(message, regenerate));
  }
  return views.get(message);
}

function drawMessage(message) {
  const isStreaming = message === running?.exchange.reply;
  viewOf(message).update(isStreaming ? running.exchange.progress() : undefined);
}

function draw() {
  const messages = chat.conversation?.messages ?? [];
  const list = byId("messages");
  const nodes = messages.map((message) => viewOf(message).node);
  // Nodes that stay are not moved, so that they keep the focus and the scroll position.
  [...list.children].filter((node) => !nodes.includes(node)).forEach((node) => node.remove());
  list.append(...nodes.slice(list.children.length));
  messages.forEach(drawMessage);
  byId("welcome").hidden = Boolean(chat.conversation);
  setText(byId("send"), running ? "Stop" : "Send");
}

export function open(conversation) {
  const isAnother = conversation?.id !== chat.conversation?.id;
  chat.conversation = conversation ?? null;
  clearNotice("damaged");
  if (conversation?.isDamaged) {
    const download = button("Download", () => store.downloadConversation(conversation));
    showNotice("damaged", DAMAGED, download);
  }
  draw();
  if (isAnother) {
    clearFailure();
    follow();
  }
  chat.dispatchEvent(new Event("change"));
}

export function remove(conversation) {
  if (running?.conversation === conversation) {
    running.isDeleted = true;
    running.exchange.stop();
  }
  store.remove(conversation);
}

function setPrompt(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  if (prompt.value) prompt.style.height = `${prompt.scrollHeight}px`;
}

/** Streams the reply to `messages` into the conversation. Returns what `running` held. */
async function stream(conversation, messages) {
  const exchange = new Exchange();
  const task = (running = { exchange, conversation });
  server.task = "reply";
  Object.assign(conversation, { messages: [...messages, exchange.reply], isBusy: true });
  store.save(conversation);
  open(conversation);
  follow();
  const timer = setInterval(() => drawMessage(exchange.reply), REDRAW_MS);
  task.error = await exchange.run(messages);
  clearInterval(timer);
  running = server.task = null;
  conversation.isBusy = false;
  return task;
}

/** If nothing of a reply arrives, the conversation is put back, and `typed` returns to the box. */
async function ask(conversation, messages, typed = "") {
  const before = conversation.messages;
  clearFailure();
  setText(byId("announcement"), "Waiting for the reply.");
  const { exchange, error, isDeleted } = await stream(conversation, messages);
  if (isDeleted) return draw();
  clearFailure();
  const { reply } = exchange;
  const isUndone = isEmpty(reply) && !reply.timings;
  if (isUndone) {
    conversation.messages = before;
    setPrompt([typed, prompt.value].filter(Boolean).join("\n\n"));
  }
  if (conversation.messages.length) store.save(conversation);
  else store.remove(conversation);
  draw();
  if (isUndone && error) showFailure(typed ? "Your message was not sent." : "No new reply.", error);
  setText(byId("announcement"), isUndone ? "" : endingOf(reply) || "The reply is complete.");
}

function isFree() {
  if (server.task === "race") showNotice("request", "A race is being timed. Wait for its end.");
  return !server.task;
}

function send() {
  const text = prompt.value;
  if (!text.trim() || !isFree()) return;
  const isNew = !chat.conversation || chat.conversation.isDamaged;
  const conversation = isNew ? store.create(text) : chat.conversation;
  setPrompt("");
  ask(conversation, [...conversation.messages, { role: "user", text }], text);
}

function regenerate() {
  if (!isFree()) return;
  prompt.focus();
  ask(chat.conversation, chat.conversation.messages.slice(0, -1));
}

function startComposer() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (running) running.exchange.stop();
    else send();
  };
  prompt.oninput = () => {
    fitPrompt();
    clearFailure();
  };
  prompt.onkeydown = (event) => {
    // Safari reports the Enter that confirms an input method's text only by this key code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    send();
  };
  for (const example of byId("examples").children) {
    example.onclick = () => {
      setPrompt(example.textContent);
      prompt.focus();
    };
  }
}

export function startChat() {
  startComposer();
  startFollowing();
  byId("chat-view").onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.exchange.stop();
  };
  store.conversations.addEventListener("change", () => open(store.find(chat.conversation?.id)));
  // A phone may end a hidden tab without any further event.
  const saveProgress = () => running && !running.isDeleted && store.save(running.conversation);
  window.addEventListener("pagehide", saveProgress);
  document.addEventListener("visibilitychange", saveProgress);
}
