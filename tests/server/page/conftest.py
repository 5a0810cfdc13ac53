"""One browser and one scripted server for all tests of the page."""

import pytest
import tomli_w
from playwright.sync_api import expect, sync_playwright

from mtplx.settings.profiles import Profile
from tests.support.browser import CHROMIUM, CONTEXT_WINDOW, GATE, QUIET, visit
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
def context():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.add_init_script(GATE)
        yield context


@pytest.fixture(scope="package")
def shared_tab(context, site):
    """A new tab is a new process, so most tests take turns in this one."""
    tab = context.new_page()
    tab.goto(f"{site.url}/health")
    return tab


@pytest.fixture
def tab(shared_tab, site):
    """The shared tab with nothing stored. Each test also checks that no script failed, that the
    content security policy blocked nothing, and that no other host was asked."""
    tab, faults, requests = shared_tab, [], []

    def note_violation(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    listeners = {
        "request": lambda request: requests.append(request),
        "pageerror": lambda error: faults.append(error),
        "console": note_violation,
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.requests = requests
    tab.set_viewport_size({"width": 900, "height": 600})
    tab.emulate_media(color_scheme="light", reduced_motion="no-preference")
    tab.evaluate("localStorage.clear(); sessionStorage.clear()")
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.context.set_offline(False)
    tab.unroute_all(behavior="ignoreErrors")
    tab.goto(f"{site.url}/health")
    assert not faults
    assert all(request.url.removeprefix("blob:").startswith(site.url) for request in requests)


@pytest.fixture
def page(tab, site):
    return visit(tab, site.url)


@pytest.fixture
def other_tab(context, site):
    with context.new_page() as other:
        other.goto(f"{site.url}/health")
        yield other
