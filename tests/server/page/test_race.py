"""The race of one prompt with and without speculation."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import IN_BROWSER, REPEATING, ask, completions
from tests.support.requests import HELLO, KEY
from tests.support.scripted import say

pytestmark = IN_BROWSER

# A clock that moves only when a request is sent: 2 s for a plain run, and 4 s for any other.
SLOW_DRAFTS = """() => {
  let now = 0;
  performance.now = () => now;
  const send = window.fetch;
  window.fetch = (path, options) => {
    if (path.endsWith("completions")) now += options.body.includes('"ar"') ? 2000 : 4000;
    return send(path, options);
  };
}"""


def race(page, reply=REPEATING):
    page.click("#race-tab")
    page.fill("#race-prompt", say(reply))
    page.click("#race-start")
    expect(page.locator("#replay")).to_be_visible()
    return page.locator("#verdict")


def test_the_runs_are_alike_apart_and_unaided(page):
    ask(page, REPEATING)  # the prefix cache now has the race's prompt and reply
    expect(page.locator(".answer p")).to_be_visible()
    events = []
    page.on("request", lambda request: events.append(request.url.rpartition("/")[2]))
    verdict = race(page)
    expect(verdict).to_contain_text("The words are the same.")
    assert verdict.locator(".ending").count() == 0
    plain, drafting = completions(page)[-2:]
    assert plain == {**drafting, "speculative": {"mode": "ar"}}
    assert plain["cache_prompt"] is False and isinstance(plain["seed"], int)
    during = events[events.index("completions") :]
    assert during[:6] == ["completions"] * 2 + ["stats"] + ["completions"] * 2 + ["stats"]

    expect(page.locator(".lane.done .answer")).to_have_text([REPEATING] * 2)
    without, with_drafts = page.locator(".lane").all()
    assert without.locator("mark").count() == 0 < with_drafts.locator("mark").count()
    assert without.bounding_box()["y"] == with_drafts.bounding_box()["y"]
    page.press("#clock", "Home")
    expect(page.locator(".lane .answer")).to_have_text(["", ""])


def test_a_loss_is_reported_and_both_runs_are_on_one_clock(page):
    page.evaluate(SLOW_DRAFTS)
    expect(race(page)).to_contain_text("0.50× as fast with speculation, which is slower")
    page.fill("#clock", "75")
    expect(page.locator(".lane .time")).to_have_text(["Done in 2.00 s", "3.00 s"])
    expect(page.locator(".lane .answer")).to_have_text([REPEATING, ""])


@pytest.mark.parametrize("fault", ["other words", "another client"])
def test_a_doubtful_race_says_so(page, site, fault):
    def disturb(route):
        body = route.request.post_data
        if fault == "other words" and "speculative" not in body:
            body = body.replace(say("abcd"), say("abXd"))
        elif fault == "another client":
            httpx.post(route.request.url, json=HELLO, headers={"x-api-key": KEY})
        route.continue_(post_data=body)

    page.route("**/completions", disturb)
    warning = "The words differ after 2 characters" if fault == "other words" else "not fair"
    expect(race(page, "abcd")).to_contain_text(warning)


def test_the_chat_waits_for_a_race_which_can_be_stopped(page):
    page.route("**/completions", lambda route: None)  # never answered
    page.click("#race-tab")
    page.click("#race-start")
    page.click("#chat-tab")
    page.fill("#prompt", "Hello")
    page.click("#send")
    expect(page.locator("#notices")).to_contain_text("A race is being timed")
    page.click("#race-tab")
    page.click("#race-stop")
    expect(page.locator("#verdict")).to_have_text("The race was stopped.")
    expect(page.locator("#notices")).to_be_empty()
    assert len(completions(page)) == 1
