// Shades the text that came from accepted draft tokens.

import { element } from "./dom.js";

/** The passage's text from `start` to `end`, as strings and <mark> elements. */
export function shaded({ text, drafted }, start = 0, end = text.length) {
  const parts = [];
  let position = start;
  for (const [first, last] of drafted) {
    if (first >= end) break;
    if (last <= position) continue;
    const from = Math.max(first, position);
    parts.push(text.slice(position, from));
    position = Math.min(last, end);
    parts.push(element("mark", {}, text.slice(from, position)));
  }
  parts.push(text.slice(position, end));
  return parts.filter((part) => part !== "");
}

function descendants(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_ELEMENT | NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  return nodes;
}

/**
 * Shades the HTML that was rendered from a passage. Each block names its first line in the source,
 * and its text is looked for from there on. Text that Markdown has changed, such as an entity, is
 * not found on its line and stays unshaded.
 */
export function shadeRendered(root, passage) {
  const source = passage.text;
  const breaks = [...source.matchAll(/\r\n?|\n/g)];
  const lineStarts = [0, ...breaks.map((match) => match.index + match[0].length)];
  let position = 0;

  function shadeLine(text) {
    const start = source.indexOf(text, position);
    if (!text || start < 0 || source.slice(position, start).trim().includes("\n")) return [text];
    position = start + text.length;
    return shaded(passage, start, position);
  }

  for (const node of descendants(root)) {
    if (node.nodeType === Node.ELEMENT_NODE) {
      position = lineStarts[node.dataset.line] ?? position;
    } else if (node.data !== "\n") {
      const lines = node.data.split(/(\n)/);
      node.replaceWith(...lines.flatMap((line) => (line === "\n" ? line : shadeLine(line))));
    }
  }
}
