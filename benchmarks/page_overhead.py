"""How much the page slows decoding: python benchmarks/page_overhead.py URL [--pairs N]

The server at URL must be idle and need no API key. Each pair of runs decodes the same reply, once
for a plain HTTP client and once for the page in headless Chromium, in alternating order. The
speeds are the server's own.
"""

import argparse
import shutil
import statistics

import httpx
from playwright.sync_api import Page, sync_playwright

PROMPT = "Write a tutorial on sorting in Python, with headings, lists and several code examples."
SETTINGS = {"temperature": 0, "max_tokens": 400}


def last_speed(url: str) -> float:
    return float(httpx.get(f"{url}/stats").json()["last"]["decode_tok_s"])


def without_page(url: str) -> float:
    body = {"messages": [{"role": "user", "content": PROMPT}], "stream": True, **SETTINGS}
    httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status()
    return last_speed(url)


def with_page(url: str, page: Page) -> float:
    page.goto(url)
    page.click("#open-settings")
    for name, value in SETTINGS.items():
        page.fill(f"[name={name}]", str(value))
    page.get_by_role("button", name="Done").click()
    page.fill("#prompt", PROMPT)
    with page.expect_request_finished(lambda request: "completions" in request.url, timeout=0):
        page.click("#send")
    page.goto("about:blank")
    return last_speed(url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--pairs", type=int, default=6)
    arguments = parser.parse_args()
    url, ratios = arguments.url.rstrip("/"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with_page(url, page)  # to warm up
        for pair in range(arguments.pairs):
            if pair % 2:
                shown, plain = with_page(url, page), without_page(url)
            else:
                plain, shown = without_page(url), with_page(url, page)
            ratios.append(shown / plain)
            print(f"{plain:.1f} tok/s without the page, {shown:.1f} with it", flush=True)
    low, median, high = min(ratios), statistics.median(ratios), max(ratios)
    print(f"With the page: {median:.3f} of the speed ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
