"""Time a request for several choices of a long prompt, with and without sharing its prefill.

python benchmarks/choices.py [options of mtplx serve]
"""

import statistics
import sys
import time
import uuid

import httpx
from servers import mtplx_serve

REPEATS = 3
CASES = {
    "n=1": {"n": 1},
    "n=4": {"n": 4},
    "n=4, each prefilled": {"n": 4, "cache_prompt": False},
}
DOCUMENT = " ".join(f"Shelf {number} holds {number * 7 % 31} books." for number in range(90))


def ask(client: httpx.Client, fields: dict[str, int]) -> tuple[float, int]:
    """The seconds that a request takes, and its prompt tokens. Each prompt is new."""
    body = {"prompt": f"{uuid.uuid4()} {DOCUMENT}", "max_tokens": 16, "ignore_eos": True, **fields}
    started = time.perf_counter()
    reply = client.post("/v1/completions", json={**body, "temperature": 0.8}).raise_for_status()
    return time.perf_counter() - started, reply.json()["usage"]["prompt_tokens"]


def main() -> None:
    with (
        mtplx_serve("--disk-cache", "off", *sys.argv[1:]) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
    ):
        ask(client, {})  # to warm up
        runs = [[ask(client, fields) for fields in CASES.values()] for _ in range(REPEATS)]
    for name, measured in zip(CASES, zip(*runs, strict=True), strict=True):
        seconds, tokens = map(statistics.median, zip(*measured, strict=True))
        print(f"{name}: {seconds:.2f} s for a prompt of {tokens:.0f} tokens")


if __name__ == "__main__":
    main()
