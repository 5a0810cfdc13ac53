// The model picker and the settings dialog, and the request that they describe.

import { clearFailure, server } from "./connection.js";
import { byId, setText } from "./dom.js";
import { clearNotice, showNotice } from "./notices.js";
import * as storage from "./storage.js";

const ENTRY = "mtplx.settings";
const FORMAT = 1;
const NUMBERS = ["temperature", "top_p", "top_k", "min_p", "max_tokens", "seed"];
const TEXT_FIELDS = ["system", ...NUMBERS];

const form = byId("settings-form");
const fields = form.elements;
const picker = byId("model");
let wantedModel = "";

/** The chosen model's entry in /v1/models, if the server has been reached. */
export const chosenModel = () => server.models.find((model) => model.id === picker.value);

/** The body of a request for a reply to `messages`. */
export function requestFor(messages) {
  const system = fields.system.value.trim();
  const body = {
    model: picker.value || wantedModel,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
  };
  for (const name of NUMBERS) {
    if (fields[name].value !== "") body[name] = Number(fields[name].value);
  }
  return body;
}

function applyShading() {
  document.body.classList.toggle("unshaded", !fields.shading.checked);
}

function save() {
  const stored = { format: FORMAT, model: wantedModel, shading: fields.shading.checked };
  for (const name of TEXT_FIELDS) stored[name] = fields[name].value;
  if (storage.write(ENTRY, JSON.stringify(stored))) clearNotice("settings");
  else showNotice("settings", "The browser cannot store the settings. They last until a reload.");
  applyShading();
  clearFailure();
}

function load() {
  const text = storage.read(ENTRY);
  const stored = storage.parse(text, FORMAT);
  if (text !== null && !stored) {
    showNotice("settings", "The stored settings cannot be read. Open Settings to set them again.");
  }
  for (const name of TEXT_FIELDS) fields[name].value = stored?.[name] ?? "";
  fields.shading.checked = stored?.shading ?? true;
  wantedModel = stored?.model ?? "";
  applyShading();
}

/** The options are changed in place, so that a poll does not close the open list. */
function showModels() {
  picker.length = server.models.length;
  server.models.forEach(({ id, loaded }, index) => {
    const option = picker.options[index];
    if (option.value !== id) option.value = id;
    setText(option, loaded ? id : `${id} (not loaded)`);
  });
  const index = Math.max(0, server.models.findIndex((model) => model.id === wantedModel));
  if (picker.selectedIndex !== index) picker.selectedIndex = index;
  picker.disabled = server.models.length === 0;
}

export function startSettings() {
  load();
  server.addEventListener("update", showModels);
  picker.addEventListener("change", () => {
    wantedModel = picker.value;
    save();
  });
  byId("open-settings").onclick = () => byId("settings").showModal();
  byId("settings").onclose = save;
  form.oninput = save;
  window.addEventListener("storage", (event) => {
    if (event.key === ENTRY) load();
  });
}
