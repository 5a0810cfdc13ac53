// Messages above the view. Each has a topic, by which it is cleared when its cause is gone.

import { byId, element } from "./dom.js";

const shown = new Map();

export function showNotice(topic, text, ...buttons) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  clearNotice(topic);
  const notice = element("div", { className: "notice" }, element("span", {}, text), ...buttons);
  shown.set(topic, notice);
  byId("notices").append(notice);
}

export function clearNotice(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}
