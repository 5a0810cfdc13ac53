// Starts the page, and shows the view that the address names: #chat, #chat/ID, #race or #server.

import { chat, open, startChat } from "./chat.js";
import { startConnection } from "./connection.js";
import { find, startConversations } from "./conversations.js";
import { drawDashboard, startDashboard } from "./dashboard.js";
import { byId } from "./dom.js";
import { startRace } from "./race.js";
import { startSettings } from "./settings.js";
import { startSidebar } from "./sidebar.js";

const VIEWS = ["chat", "race", "server"];

function route() {
  const [name, id] = location.hash.slice(1).split("/");
  const current = VIEWS.includes(name) ? name : "chat";
  for (const view of VIEWS) {
    byId(`${view}-view`).hidden = view !== current;
    byId(`${view}-tab`).ariaCurrent = view === current ? "page" : null;
  }
  open(current === "chat" ? find(id) : chat.conversation);
  drawDashboard();
  // On a touch screen, the focus would bring up a keyboard that covers the conversation.
  if (current === "chat" && matchMedia("(hover: hover)").matches) byId("prompt").focus();
}

/** The address names the open conversation, so that a reload returns to it. */
function updateAddress() {
  const address = chat.conversation ? `#chat/${chat.conversation.id}` : "#chat";
  byId("chat-tab").href = address;
  if (!byId("chat-view").hidden) history.replaceState(null, "", address);
}

function newChat() {
  history.pushState(null, "", "#chat");
  route();
}

startSettings();
startConversations();
startChat();
startSidebar(newChat);
startRace();
startDashboard();
chat.addEventListener("change", updateAddress);
window.addEventListener("hashchange", route);
route();
startConnection();
