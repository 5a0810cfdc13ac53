"""Attaching images. The server's list of models is altered, to say that the first one sees."""

import base64
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from mtplx.images import Image
from tests.support.browser import IN_BROWSER, ask, completions, poll, send, visit
from tests.support.image_files import b64, data_url, halves, saved

pytestmark = IN_BROWSER

FROZEN = json.loads((Path(__file__).parents[2] / "frozen/page-storage-images.json").read_text())
UNSENT = json.loads((Path(__file__).parents[2] / "frozen/page-unsent-images.json").read_text())
PNG = saved(halves())
TRANSFER = """([kind, data]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (byte) => byte.charCodeAt(0));
  transfer.items.add(new File([bytes], `${kind}.png`, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  const event = kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options);
  document.getElementById("prompt").dispatchEvent(event);
}"""


@pytest.fixture
def page(tab, site):
    def first_sees(route):
        listing = route.fetch().json()
        listing["data"][0]["input_modalities"].append("image")
        route.fulfill(json=listing)

    tab.route("**/v1/models", first_sees)
    return visit(tab, site.url)


def choose(page, **files):
    listed = [
        {"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()
    ]
    page.set_input_files("#files", listed)


def sent_urls(request):
    return [part["image_url"]["url"] for part in request["messages"][0]["content"][:-1]]


def test_images_are_attached_sent_and_kept(page):
    choose(page, small=PNG, broken=b"text", large=saved(halves(3200, 100)))
    expect(page.locator("#notices")).to_contain_text("cannot read broken")
    for kind in ("paste", "drop"):
        page.evaluate(TRANSFER, [kind, b64(PNG)])
    expect(page.locator("#attachments li")).to_have_count(4)
    page.get_by_role("button", name="Remove paste.png").click()
    page.reload()
    expect(page.locator("#attach")).to_be_visible()
    expect(ask(page, "Red")).to_contain_text("Red")
    small, large, dropped = sent_urls(completions(page)[0])
    assert small == dropped == data_url(PNG)
    assert Image(base64.b64decode(large.partition(",")[2]), "it").picture().size == (1600, 50)
    page.reload()
    expect(page.locator(".user canvas")).to_have_count(3)
    expect(page.locator("#attachments li")).to_have_count(0)
    expect(ask(page, "Blue")).to_contain_text("Blue")
    assert sent_urls(completions(page)[1]) == [small, large, dropped]


def test_an_image_that_was_not_sent_stays_in_the_box(page):
    choose(page, small=PNG)
    page.route("**/completions", lambda route: route.fulfill(status=400, body="{}"))
    send(page, "")
    expect(page.locator("#notices")).to_contain_text("Your message was not sent")
    expect(page.locator("#attachments li")).to_have_count(1)
    page.select_option("#model", index=1)
    poll(page)
    expect(page.locator("#attach")).to_be_hidden()
    send(page, "What?")
    expect(page.locator("#notices")).to_contain_text("This model cannot see images")
    page.evaluate(TRANSFER, ["drop", b64(PNG)])
    expect(page.locator("#notices")).to_contain_text("Nothing was attached")
    assert len(completions(page)) == 1


def test_a_stored_conversation_with_an_image_opens(tab, site):
    entries = {key: json.dumps(value) for key, value in FROZEN.items()}
    tab.evaluate("entries => Object.assign(localStorage, entries) && null", entries)
    visit(tab, f"{site.url}/#chat/2-2")
    expect(tab.get_by_role("img", name="halves.png")).to_have_attribute("width", "32")


def test_stored_unsent_images_return_to_the_box(page):
    entries = {key: json.dumps(value) for key, value in UNSENT.items()}
    page.evaluate("entries => Object.assign(sessionStorage, entries) && null", entries)
    page.reload()
    expect(page.get_by_role("button", name="Remove halves.png")).to_be_visible()
