// Keeps the end of the conversation in view, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_END_PIXELS = 24;

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

export function follow() {
  isFollowing = true;
  byId("latest").hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function stopFollowing() {
  isFollowing = false;
}

/** Growing text also moves the end away, so only a move upwards counts as the reader's. */
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const isAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS;
  if (isAtEnd) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
  byId("latest").hidden = isFollowing;
}

export function startFollowing() {
  scroller.onscroll = noteScroll;
  // Unfolded reasoning is read from its start.
  scroller.onclick = (event) => {
    if (event.target.matches("[aria-busy=false] details:not([open]) summary")) stopFollowing();
  };
  byId("latest").onclick = () => {
    follow();
    byId("prompt").focus();
  };
  const observer = new ResizeObserver(() => {
    if (isFollowing) follow();
  });
  observer.observe(byId("messages"));
  observer.observe(scroller);
}
