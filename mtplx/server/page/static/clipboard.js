// Copy buttons.

import { button, element } from "./dom.js";

/** Browsers offer the clipboard API only over HTTPS and on localhost. */
function copyBySelection(text) {
  const focused = document.activeElement;
  const field = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelection(text);
  }
}

export function copyButton(label, getText) {
  async function onclick() {
    made.textContent = (await copy(getText())) ? "Copied" : "The browser refused to copy";
    setTimeout(() => (made.textContent = label), 2000);
  }
  const made = button(label, onclick, "quiet");
  return made;
}
