"""The race of one prompt with and without speculation."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import IN_BROWSER, REPEATING, ask, completions, send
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
    verdict = race(page)
    expect(verdict).to_contain_text("The words are the same.")
    assert verdict.locator(".ending").count() == 0
    plain, drafting = completions(page)[-2:]
    assert plain == {**drafting, "speculative": {"mode": "ar"}}
    assert plain["cache_prompt"] is False and isinstance(plain["seed"], int)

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


def test_nothing_else_is_asked_of_the_server_during_a_run(page):
    def hold_the_plain_run(route):
        if "Hello" in route.request.post_data:  # the warm-up
            route.continue_()

    ask(page, "*Stored*")
    page.goto(page.url.partition("#")[0])  # so the conversation is yet to be rendered
    page.route("**/completions", hold_the_plain_run)
    page.click("#race-tab")
    with page.expect_request(lambda request: '"max_tokens":200' in (request.post_data or "")):
        page.click("#race-start")
    page.requests.clear()
    page.click("#conversations a")
    send(page, "Meanwhile")
    expect(page.locator("#notices")).to_contain_text("A race is being timed")
    expect(page.locator(".answer")).to_have_text("*Stored*")
    page.click("#race-tab")
    assert [request for request in page.requests if request.resource_type == "fetch"] == []
    page.click("#race-stop")
    expect(page.locator("#verdict")).to_have_text("The race was stopped.")
    expect(page.locator("#notices")).to_be_empty()
    expect(page.locator(".answer em")).to_have_text("Stored")
