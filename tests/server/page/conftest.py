"""One browser and one scripted server for all tests of the page."""

import json

import pytest
import tomli_w
from playwright.sync_api import expect, sync_playwright

from mtplx.settings.profiles import Profile
from tests.support.browser import CHROMIUM, CONTEXT_WINDOW, GATE, QUIET
from tests.support.models import load
from tests.support.requests import KEY
from tests.support.scripted import server_process

SWEEP = [
    {"depth": 0, "tok_s": 40.0, "speedup": 1.0},
    {"depth": 1, "tok_s": 56.0, "speedup": 1.4, "acceptance": 0.8},
    {"depth": 2, "tok_s": 64.0, "speedup": 1.6, "acceptance": 0.7},
    {"depth": 3, "tok_s": 32.0, "speedup": 0.8, "acceptance": 0.5},
]


@pytest.fixture(scope="package")
def site(folder, checkpoint, tmp_path_factory):
    """It serves a tuned reasoning model, and a second model that is not loaded yet."""
    profile = Profile(setup=load(folder).setup, depth=2, speedup=1.6, candidates=SWEEP)
    config = tmp_path_factory.mktemp("page") / "config.toml"
    config.write_text(tomli_w.dumps({"format": 1, "profiles": [profile.to_dict()]}))
    options = ["--api-key", KEY, "--disk-cache", "off", "--context-window", CONTEXT_WINDOW]
    models = ["--model", folder, "--model", checkpoint(), "--spec-draft-n-max", 4]
    with server_process(*models, *options, MTPLX_CONFIG=str(config)) as process:
        yield process


@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="package")
def context(browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.add_init_script(GATE)
    return context


@pytest.fixture
def visit(site, context):
    """Opens the page in a new tab. Every test also checks that no script failed, that the content
    security policy blocked nothing, and that no other host was asked."""
    pages, faults = [], []

    def note_violation(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    def open_tab(path="/", key=KEY, prepare=lambda page: None):
        page = context.new_page()
        pages.append(page)
        page.requests = []
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note_violation)
        if key:
            page.add_init_script(f"sessionStorage['mtplx.key'] = {json.dumps(key)}")
        prepare(page)
        page.goto(site.url + path)
        if key:
            expect(page.locator("#connection")).to_contain_text("Connected")
        return page

    yield open_tab
    addresses = [request.url.removeprefix("blob:") for page in pages for request in page.requests]
    context.set_offline(False)
    for page in pages:
        page.evaluate("Storage.prototype.setItem = () => {}; localStorage.clear()")
        page.close()
    assert not faults
    assert all(address.startswith(site.url) for address in addresses)


@pytest.fixture
def page(visit):
    return visit()
