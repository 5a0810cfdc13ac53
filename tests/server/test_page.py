"""The page, in headless Chromium."""

import shutil

import pytest

from tests.support.scripted import say, server_process

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_shades_drafts_and_shows_output_as_text(checkpoint):
    from playwright.sync_api import expect, sync_playwright

    reply = "<img src=x onerror=document.title='run'> " + "again and " * 8
    options = (
        "--model",
        checkpoint(),
        "--api-key",
        "key",
        "--disk-cache",
        "off",
        "--spec-draft-n-max",
        4,
    )
    with server_process(*options) as server, sync_playwright() as playwright:
        page, requested = (
            playwright.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(),
            [],
        )
        page.on("request", lambda request: requested.append(request.url))
        page.goto(server.url)
        page.fill("#key", "key")
        page.fill("#prompt", say(reply))
        page.click("#send")
        expect(page.locator("#acceptance")).to_contain_text("Draft 1", timeout=60_000)
        expect(page.locator("#reply")).to_have_text(reply)
        assert page.locator("#reply mark").count() > 0
        assert (page.locator("#reply img").count(), page.title()) == (0, "mtplx")
        assert float(page.inner_text("#speed")) > 0
        assert "mtplx tune" in page.inner_text("#profile")
        assert all(url.startswith(server.url) for url in requested)
