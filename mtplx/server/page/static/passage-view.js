// Shows a reply's answer or reasoning: Markdown as far as it has been rendered, then plain text.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { renderSoon } from "./markdown.js";
import { shaded, shadeRendered } from "./shading.js";

const TOO_LONG = "This text is too long to format, so it is shown as it was written.";
const OPEN_BLOCKS = "p, li, h1, h2, h3, h4, h5, h6, pre code";

function addCodeHeader(pre) {
  const copy = copyButton("Copy code", () => pre.textContent);
  const header = element("figcaption", {}, pre.dataset.language, copy);
  const figure = element("figure", {}, header);
  pre.replaceWith(figure);
  figure.append(pre);
}

export class PassageView {
  node = element("div", { className: "prose" });
  isStreaming = false;
  #passage;
  #tail = element("span", { className: "plain" });
  #shownLength = 0;
  #askedLength = 0;
  #isTooLong = false;

  constructor(passage) {
    this.#passage = passage;
    this.node.append(this.#tail);
  }

  update(isStreaming) {
    const hasEnded = this.isStreaming && !isStreaming;
    this.isStreaming = isStreaming;
    this.#extendTail();
    if (this.#isTooLong || this.#shownLength === 0) return;
    if (hasEnded || this.#askedLength < this.#shownLength) renderSoon(this);
  }

  #extendTail() {
    this.#tail.append(...shaded(this.#passage, this.#shownLength));
    this.#shownLength = this.#passage.text.length;
  }

  /** The text to render now. Trailing white space is left to the tail, which keeps it. */
  source() {
    this.#askedLength = this.#passage.text.length;
    return this.#passage.text.trimEnd();
  }

  showRendered(source, html) {
    // This is the only markup that the page takes in. The server has sanitised it.
    const rendered = element("template", { innerHTML: html }).content;
    shadeRendered(rendered, this.#passage);
    const isComplete = !this.isStreaming && source === this.#passage.text.trimEnd();
    const isBlockOpen = !/(```|\|)$/.test(source);
    const lastBlock = isBlockOpen && [...rendered.querySelectorAll(OPEN_BLOCKS)].at(-1);
    rendered.querySelectorAll("pre").forEach(addCodeHeader);
    this.#tail.replaceChildren();
    (lastBlock || rendered).append(this.#tail);
    this.#shownLength = isComplete ? this.#passage.text.length : source.length;
    this.#extendTail();
    this.node.replaceChildren(rendered);
  }

  showTooLong() {
    this.#isTooLong = true;
    this.#tail.replaceChildren();
    this.#shownLength = 0;
    this.#extendTail();
    this.node.replaceChildren(this.#tail, element("p", { className: "muted" }, TOO_LONG));
  }
}
