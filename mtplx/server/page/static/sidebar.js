// The list of conversations. On a narrow screen it is a drawer.

import { chat, remove } from "./chat.js";
import { newestFirst } from "./conversations.js";
import { button, byId, element } from "./dom.js";

function setDrawer(isOpen) {
  byId("menu").ariaExpanded = String(isOpen);
  document.body.classList.toggle("drawer-open", isOpen);
}

const isDrawerOpen = () => document.body.classList.contains("drawer-open");

function confirmRemoval(conversation) {
  if (!confirm(`Delete “${conversation.title}”?`)) return;
  remove(conversation);
  byId("new-chat").focus();
}

function item(conversation) {
  const { id, title, isUnsaved } = conversation;
  const label = isUnsaved ? `Not saved: ${title}` : title;
  const link = element("a", { id: `open-${id}`, href: `#chat/${id}`, title }, label);
  if (conversation === chat.conversation) link.ariaCurrent = "true";
  const removal = button("×", () => confirmRemoval(conversation), "quiet");
  Object.assign(removal, { id: `delete-${id}`, title: "Delete", ariaLabel: `Delete ${title}` });
  return element("li", {}, link, removal);
}

function draw() {
  const focused = document.activeElement;
  byId("conversations").replaceChildren(...newestFirst().map(item));
  if (!focused.isConnected) byId(focused.id)?.focus();
}

/** `onNewChat` shows an empty conversation. */
export function startSidebar(onNewChat) {
  chat.addEventListener("change", draw);
  byId("new-chat").onclick = () => {
    setDrawer(false);
    onNewChat();
  };
  byId("menu").onclick = () => {
    setDrawer(!isDrawerOpen());
    if (isDrawerOpen()) byId("new-chat").focus();
  };
  document.addEventListener("click", (event) => {
    if (isDrawerOpen() && event.target.closest("a, main")) setDrawer(false);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !isDrawerOpen()) return;
    setDrawer(false);
    byId("menu").focus();
  });
}
