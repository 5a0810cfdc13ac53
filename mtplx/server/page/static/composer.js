// The box in which messages are written. Its text survives a reload.

import { clearFailure } from "./connection.js";
import { byId } from "./dom.js";
import * as storage from "./storage.js";

const ENTRY = "mtplx.unsent";

const prompt = byId("prompt");

export const unsentText = () => prompt.value;

export function setUnsentText(text) {
  prompt.value = text;
  noteChange();
}

function noteChange() {
  storage.write(ENTRY, prompt.value, "sessionStorage");
  prompt.style.height = "auto";
  // A box in a hidden view has no height to measure.
  if (prompt.value && prompt.scrollHeight) prompt.style.height = `${prompt.scrollHeight}px`;
}

/** Enter only ever sends. The button does what its label says, which may be Stop. */
export function startComposer({ onEnter, onButton }) {
  setUnsentText(storage.read(ENTRY, "sessionStorage") ?? "");
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    onButton();
  };
  prompt.oninput = () => {
    noteChange();
    clearFailure();
  };
  prompt.onkeydown = (event) => {
    // Safari reports the Enter that confirms an input method's text only by this key code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    onEnter();
  };
  for (const example of byId("examples").children) {
    example.onclick = () => {
      setUnsentText(example.textContent);
      prompt.focus();
    };
  }
}
