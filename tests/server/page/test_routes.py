import httpx
import pytest

from mtplx.server.page import MAX_MARKDOWN_BYTES, STATIC
from tests.support.requests import KEY
from tests.support.scripted import eventually

pytestmark = pytest.mark.xdist_group("page")


@pytest.fixture
def visitor(site):
    with httpx.Client(base_url=site.url, timeout=60) as client:
        yield client


def test_the_files_need_no_key_and_allow_nothing_inline(visitor):
    for path in STATIC.iterdir():
        assert visitor.get(f"/page/{path.name}").content == path.read_bytes()
    policy = visitor.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    for path in ("/page/markdown.py", "/page/..%2Fmarkdown.py", "/page/..%2Fstats"):
        assert visitor.get(path).status_code == 404


def test_markdown_needs_the_key_and_has_a_limit(visitor):
    assert visitor.post("/markdown", content="a").status_code == 401
    visitor.headers["x-api-key"] = KEY
    assert "<em>\ufffd</em>" in visitor.post("/markdown", content=b"*a*\n*\xff*").json()["html"]
    assert visitor.post("/markdown", content="a" * MAX_MARKDOWN_BYTES).status_code == 200
    refused = visitor.post("/markdown", content="a" * (MAX_MARKDOWN_BYTES + 1))
    assert refused.status_code == 413 and "64 KiB" in refused.text


def test_the_page_does_not_flood_the_log(visitor, site):
    visitor.headers["x-api-key"] = KEY
    for name in ("main.js", "chat.js", "style.css"):
        visitor.get(f"/page/{name}")
        visitor.post("/markdown", content=name)
    visitor.get("/last")
    eventually(lambda: any("route=/last" in line for line in site.log))
    for route in ("route=/page/", "route=/markdown"):
        assert sum(route in line and "status=200" in line for line in site.log) == 1
