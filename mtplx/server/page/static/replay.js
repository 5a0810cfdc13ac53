// Plays the recorded runs of a race side by side, on one clock.

import { byId, element, setText } from "./dom.js";
import { replyFigures, seconds } from "./format.js";
import { shaded } from "./shading.js";

const clock = byId("clock");
let lanes = [];
let duration = 0;
let frame = 0;

class Lane {
  #run;
  #round = null;
  #time = element("span", { className: "time" });
  #bar = element("progress", { ariaHidden: "true" });
  #reasoning = element("div", { className: "plain muted" });
  #answer = element("div", { className: "plain answer" });
  #text = element("div", { className: "lane-text", tabIndex: 0 }, this.#reasoning, this.#answer);

  constructor(title, run) {
    this.#run = run;
    const heading = element("h3", {}, title, this.#time);
    const summary = replyFigures(run.reply.timings).join(" · ");
    const figures = element("p", { className: "muted" }, summary);
    this.node = element("section", { className: "card lane", ariaLabel: title });
    this.node.append(heading, this.#bar, this.#text, figures);
  }

  showAt(time) {
    const { reply, rounds } = this.#run;
    const isDone = time >= this.#run.time;
    setText(this.#time, isDone ? `Done in ${seconds(this.#run.time)}` : seconds(time));
    this.node.classList.toggle("done", isDone);
    const round = rounds.findLast((each) => each.time <= time);
    if (round === this.#round) return;
    this.#round = round;
    const { reasoning, answer } = round ?? { reasoning: 0, answer: 0 };
    this.#reasoning.replaceChildren(...shaded(reply.reasoning, 0, reasoning));
    this.#answer.replaceChildren(...shaded(reply.answer, 0, answer));
    this.#bar.max = reply.reasoning.text.length + reply.answer.text.length || 1;
    this.#bar.value = reasoning + answer;
    this.#text.scrollTop = this.#text.scrollHeight;
  }
}

function showAt(time) {
  clock.value = (time / duration) * clock.max;
  clock.ariaValueText = seconds(time);
  setText(byId("clock-time"), seconds(time));
  for (const lane of lanes) lane.showAt(time);
}

function play() {
  cancelAnimationFrame(frame);
  const started = performance.now();
  function step() {
    const time = Math.min(performance.now() - started, duration);
    showAt(time);
    if (time < duration) frame = requestAnimationFrame(step);
  }
  step();
}

/** `runs` has each recorded run under its title. */
export function showReplay(runs) {
  lanes = Object.entries(runs).map(([title, run]) => new Lane(title, run));
  duration = Math.max(...Object.values(runs).map((run) => run.time));
  byId("lanes").replaceChildren(...lanes.map((lane) => lane.node));
  byId("replay").hidden = false;
  byId("replay").scrollIntoView({ block: "nearest" });
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) showAt(duration);
  else play();
}

export function hideReplay() {
  cancelAnimationFrame(frame);
  byId("replay").hidden = true;
}

export function startReplay() {
  byId("replay-again").onclick = play;
  clock.oninput = () => {
    cancelAnimationFrame(frame);
    showAt((clock.value / clock.max) * duration);
  };
}
