"""Sending messages and reading replies."""

import json
import re

import httpx
from playwright.sync_api import expect

from tests.support.browser import (
    CONTEXT_WINDOW,
    IN_BROWSER,
    REPEATING,
    ask,
    ask_and_hold,
    completions,
    finished,
    poll,
    release,
    send,
    set_settings,
)
from tests.support.requests import HELLO, KEY, user
from tests.support.scripted import say

pytestmark = IN_BROWSER

CODE = 'def greet():\n    return "<b>hi</b>"'


def test_a_follow_up_carries_the_earlier_turns_and_the_settings(page):
    ask(page, "<think>\nHm.\n</think>\n\nOne.")
    set_settings(page, system="Be brief.", temperature=0, top_p=0.9, top_k=5, min_p=0.1, seed=7)
    page.reload()
    ask(page, "Two.")
    first, second = completions(page)
    assert second["messages"] == [
        {"role": "system", "content": "Be brief."},
        *first["messages"],
        {"role": "assistant", "content": "One.", "reasoning_content": "Hm."},
        user(say("Two.")),
    ]
    sampling = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 7}
    assert sampling.items() <= second.items() and not sampling.keys() & first.keys()
    expect(page.locator(".answer")).to_have_text(["One.", "Two."])
    page.get_by_role("button", name="Regenerate").click()
    finished(page)
    assert completions(page)[2] == second
    expect(page.locator(".answer")).to_have_text(["One.", "Two."])


def test_stop_works_with_an_empty_box_and_keeps_the_text(page):
    reply = ask_and_hold(page, "So far #")
    expect(page.locator("#prompt")).to_be_empty()
    expect(reply).to_contain_text("So far")
    page.get_by_role("button", name="Stop").click()
    expect(finished(page).locator(".ending")).to_contain_text("Stopped")
    expect(reply.locator(".answer")).to_have_text("So far #")


def test_a_long_prefill_is_shown_and_stopping_it_returns_the_message(page):
    reply = ask_and_hold(page, "#", hold_at='"role"')
    expect(reply).to_contain_text("Reading the prompt…")
    page.press("#prompt", "Escape")
    expect(page.locator("#prompt")).to_have_value(say("#"))
    expect(page.locator("article, #conversations li")).to_have_count(0)


def test_a_failed_send_keeps_the_answer_and_the_message(page):
    ask(page, "Kept.")
    too_long = "x" * CONTEXT_WINDOW
    send(page, too_long)
    expect(page.locator("#notices")).to_contain_text("not sent. The conversation does not fit")
    expect(page.locator("#prompt")).to_have_value(too_long)
    expect(page.locator(".answer")).to_have_text(["Kept."])
    page.fill("#prompt", "shorter")
    expect(page.locator("#notices")).to_be_empty()

    page.evaluate("window.holdAt = 'drafts'")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator("[aria-busy=true] .answer")).to_contain_text("K")
    release(page, is_broken=True)
    expect(page.locator("#notices")).to_contain_text("No new reply")
    expect(page.locator(".answer")).to_have_text(["Kept."])


def test_a_reply_that_did_not_finish_says_why(page):
    assert ask(page, "Whole.").locator(".ending").text_content() == ""
    reply = ask_and_hold(page, "Half #")
    release(page, is_broken=True)
    expect(reply.locator(".ending")).to_contain_text("broke off. The connection")
    expect(ask(page, "A fault \0").locator(".ending")).to_contain_text("The server failed")
    set_settings(page, max_tokens=3)
    expect(ask(page, "Too long.").locator(".ending")).to_contain_text("token limit")

    page.click("#new-chat")
    set_settings(page, max_tokens=500)
    reply = ask(page, "y" * 60, question="x" * (CONTEXT_WINDOW - 170))
    expect(reply.locator(".ending")).to_contain_text("context window")


def test_a_replys_figures_are_its_own(page, site):
    figures = ask(page, REPEATING).locator(".figures")
    timings = page.evaluate("JSON.parse(Object.values(localStorage)[0]).messages[1].timings")
    shown = figures.text_content()
    assert f"tok/s · {len(REPEATING) + 1} tokens · {timings['draft_n_accepted']} of " in shown
    httpx.post(f"{site.url}/v1/chat/completions", json=HELLO, headers={"x-api-key": KEY})
    poll(page)
    assert figures.text_content() == shown


def test_the_view_follows_a_long_answer_until_the_reader_scrolls_up(page):
    reply = ask_and_hold(page, "a\n\n" * 60 + "#" + "b\n\n" * 30)
    expect(reply.locator("p").nth(50)).to_be_in_viewport()
    expect(reply.locator("footer")).to_be_in_viewport()
    page.evaluate("document.getElementById('scroller').scrollTop = 0")
    expect(page.locator("#latest")).to_be_visible()
    release(page)
    expect(finished(page).locator(".answer p")).to_have_count(90)
    expect(page.locator(".user")).to_be_in_viewport()
    page.click("#latest")
    expect(reply.locator("footer")).to_be_in_viewport()


def test_reasoning_is_folded(page):
    reply = ask_and_hold(page, f"<think>\n**Hm**, {REPEATING}# and so on\n</think>\n\nYes.")
    expect(reply.locator("summary")).to_have_text("Thinking…")
    release(page)
    expect(reply.locator("summary")).to_have_text("Reasoning")
    expect(reply.locator(".answer")).to_have_text("Yes.")
    assert "again" not in reply.inner_text()
    reply.locator("summary").click()
    expect(reply.locator("details strong")).to_have_text("Hm")
    expect(reply.locator("details mark").first).to_be_visible()


def test_exactly_the_accepted_draft_tokens_are_shaded(page):
    rounds = []

    def record(route):
        response = route.fetch()
        chunks = [json.loads(line[5:]) for line in response.text().splitlines() if "drafts" in line]
        rounds.extend(chunk["drafts"] for chunk in chunks)
        route.fulfill(response=response)

    page.route("**/completions", record)
    answer = f"{REPEATING}\n\n```\n{REPEATING}\nand again\n```\n\n- *again* {REPEATING}"
    reply = ask(page, f"<think>\n{REPEATING}\n</think>\n\n{answer}")
    reply.locator("summary").click()
    expect(reply.locator("details p mark").first).to_be_visible()
    expect(reply.locator("li mark").first).to_be_visible()
    drafted = re.sub("</?think>", "", "".join(each["drafted"] for each in rounds))
    shaded = "".join(reply.locator("mark").all_text_contents())
    assert re.findall("[a-z]", shaded) == re.findall("[a-z]", drafted)


def test_code_is_highlighted_and_copied_with_or_without_the_clipboard_api(page):
    text = f"Like **this**:\n\n```python\n{CODE}\n```"
    reply = ask(page, text)
    expect(reply.locator("pre .code-k").first).to_have_text("def")
    page.evaluate("window.clipboard = navigator.clipboard")
    reply.get_by_role("button", name="Copy", exact=True).click()
    expect(reply.locator("footer")).to_contain_text("Copied")
    assert page.evaluate("clipboard.readText()") == text

    page.evaluate("delete Navigator.prototype.clipboard")
    reply.get_by_role("button", name="Copy code").click()
    expect(reply.locator("figcaption button")).to_have_text("Copied")
    expect(reply.locator("figcaption button")).to_be_focused()
    assert page.evaluate("clipboard.readText()") == CODE


def test_code_without_a_fence_keeps_its_indents(page):
    code = "def f(x):\n    if x:\n        return 1"
    assert ask(page, code).locator(".answer p").inner_text() == code


def test_markup_from_the_model_or_the_user_stays_text(page):
    markup = "<img src=x onerror=document.title='run'><button id=send>Go</button>"
    reply = ask(page, f"{markup} [a](javascript:go()) ![b](/picture.png) *end*", question=markup)
    expect(reply.locator("em")).to_have_text("end")
    expect(reply.locator(".answer")).to_contain_text(markup + " [a](javascript:go())")
    assert page.locator(":is(.answer, .user, #conversations a) :is(img, a, button)").count() == 0
    assert page.title() == "mtplx"


def test_text_that_is_too_long_to_format_is_shown_whole(page):
    page.route("**/markdown", lambda route: route.continue_(post_data="x" * 70_000))
    answer = ask(page, "**All** of it.").locator(".answer")
    expect(answer).to_contain_text("**All** of it.This text is too long to format")


def test_the_picker_chooses_the_model(page, checkpoint):
    other = str(checkpoint())
    expect(page.locator("#model option").last).to_have_text(f"{other} (not loaded)")
    page.select_option("#model", other)
    expect(ask(page, "Hello.").locator(".figures")).to_contain_text(other)
    page.reload()
    expect(page.locator("#model option:checked")).to_have_text(other)
    page.click("#server-tab")
    expect(page.locator("#sweep")).to_contain_text(f"mtplx tune --model {other}")
