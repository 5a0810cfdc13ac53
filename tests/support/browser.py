"""Helpers for tests of the page, in the system's headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.support.requests import KEY
from tests.support.scripted import say

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
IN_BROWSER = [
    pytest.mark.xdist_group("page"),
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
]
CONTEXT_WINDOW = 3000
REPEATING = "again and " * 8 + "again"  # n-gram drafts are accepted in it

# Lets a test hold a real reply's stream after the first event that contains `window.holdAt`.
# `window.release()` lets it go on, and `window.release(true)` ends it there.
GATE = """
const realFetch = window.fetch;
window.fetch = async (path, options) => {
  const response = await realFetch(path, options);
  const holdAt = window.holdAt;
  if (!holdAt || !path.endsWith("completions") || !response.ok) return response;
  window.holdAt = null;
  const events = (await response.text()).split(/(?<=\\n\\n)/);
  const cut = events.findIndex((event) => event.includes(holdAt)) + 1;
  return new Response(new ReadableStream({
    start(stream) {
      const send = (some) => stream.enqueue(new TextEncoder().encode(some.join("")));
      send(events.slice(0, cut));
      options.signal.onabort = () => stream.error(options.signal.reason);
      window.release = (isBroken) => {
        if (!isBroken) send(events.slice(cut));
        stream.close();
      };
    },
  }));
};
"""


def visit(tab, url):
    """Open the page with the API key, in a tab that is on the server's origin."""
    tab.evaluate("key => { sessionStorage['mtplx.key'] = key }", KEY)
    tab.goto(url)
    expect(tab.locator("#connection")).to_contain_text("Connected")
    return tab


def send(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def finished(page):
    """The last reply, once it has ended."""
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".reply").last


def ask(page, reply, question=""):
    """Make the model say `reply`, and wait for it."""
    send(page, question + say(reply))
    return finished(page)


def ask_and_hold(page, reply, hold_at="#"):
    """The same, but the stream stops after the event that contains `hold_at`."""
    page.evaluate("text => { window.holdAt = text; window.release = null }", hold_at)
    send(page, say(reply))
    page.evaluate(
        "async () => { while (!window.release) await new Promise(requestAnimationFrame) }"
    )
    return page.locator(".reply").last


def release(page, is_broken=False):
    page.evaluate("isBroken => window.release(isBroken)", is_broken)


def poll(page):
    """Poll now, instead of in two seconds."""
    page.evaluate("import('./page/connection.js').then((module) => module.poll())")


def set_settings(page, **values):
    page.click("#open-settings")
    for name, value in values.items():
        page.fill(f"[name={name}]", str(value))
    page.get_by_role("button", name="Done").click()


def completions(page):
    """The bodies of the page's generation requests so far."""
    return [each.post_data_json for each in page.requests if each.url.endswith("completions")]
