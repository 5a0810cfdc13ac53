"""Start `mtplx serve` on loopback, and measure its prefix cache or soak it. Linux only.

python benchmarks/serving.py turns|soak [options of mtplx serve]
"""

import argparse
import contextlib
import inspect
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from servers import Server, mtplx_serve

from mtplx.paths import cache_folder

SOURCE = inspect.getsource(argparse)
SOAK_REQUESTS, SOAK_WARM_UP, SOAK_CLIENTS = 1000, 300, 6


@contextlib.contextmanager
def server() -> Iterator[tuple[httpx.Client, Server]]:
    with mtplx_serve(*sys.argv[2:]) as started:
        yield httpx.Client(base_url=started.url, timeout=600), started


def turns() -> None:
    """Time the first token of each turn of a conversation, with and without the prefix cache."""

    def ask(client: httpx.Client, label: str, messages: list[Any], **more: Any) -> Any:
        body = {"messages": messages, "max_tokens": 32, "seed": 0, **more}
        reply = client.post("/v1/chat/completions", json=body).json()
        print(
            "{}: {cache_n} cached, {prompt_n} read, first token in {prompt_ms:.0f} ms".format(
                label, **reply["timings"]
            )
        )
        return reply["choices"][0]["message"]

    def after(reply: Any, question: str) -> list[Any]:
        return [*first, reply, {"role": "user", "content": question}]

    first = [{"role": "user", "content": f"{SOURCE[:17500]}\n\nWhat does this module do?"}]
    with server() as (client, _):
        reply = ask(client, "first turn", first)
        warm = [ask(client, "second turn", after(reply, "Name one of its classes."))]
    with server() as (client, _):
        second = after(reply, "Who would use it?")
        warm.append(ask(client, "second turn after a restart", second))
        cold = [
            ask(client, "uncached", turn, cache_prompt=False)
            for turn in (after(reply, "Name one of its classes."), second)
        ]
    print("same text:", warm == cold)


def soak_request(client: httpx.Client, number: int) -> str:
    """Send one random request, which may be malformed or abandoned, and return its outcome."""
    rng = random.Random(number)
    start = 2000 * rng.randrange(20)
    text = SOURCE[start : start + rng.randrange(10, 400)] + str(number)
    route = rng.choice(["chat/completions", "completions", "responses", "messages"])
    limit = rng.randrange(1, 12)
    body: dict[str, Any] = {
        "messages": [{"role": "user", "content": text}],
        "prompt": text,
        "input": text,
    }
    body |= {"max_tokens": limit, "max_output_tokens": limit, "stream": rng.random() < 0.5}
    body["speculative"] = rng.choice([{}, {"mode": "ar"}, {"depth": 2}, {"type": "ngram"}])
    roll = rng.random()
    if roll < 0.1:
        return str(client.post(f"/v1/{route}", content=text).status_code)
    if roll < 0.2:
        body[rng.choice([*body, "tools", "stop", "temperature"])] = rng.choice(
            [[{}], -3, {"a": []}, "x"]
        )
    elif roll < 0.3:
        with client.stream("POST", f"/v1/{route}", json={**body, "stream": True}):
            return "disconnected"
    response = client.post(f"/v1/{route}", json=body)
    return "500" if "The server failed" in response.text else str(response.status_code)


def soak() -> None:
    """Send many random requests, and report their outcomes and the server's memory."""
    with server() as (client, process), ThreadPoolExecutor(SOAK_CLIENTS) as pool:
        outcomes = Counter(pool.map(lambda n: soak_request(client, n), range(SOAK_WARM_UP)))
        warm = process.megabytes("VmRSS")
        outcomes.update(
            pool.map(lambda n: soak_request(client, n), range(SOAK_WARM_UP, SOAK_REQUESTS))
        )
        print(dict(outcomes))
        last, peak = map(process.megabytes, ("VmRSS", "VmHWM"))
        print(f"MB: {warm:.0f} warm, {last:.0f} last, {peak:.0f} peak")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if (kernels := cache_folder() / "kernels").exists():
            Path(folder, "kernels").symlink_to(kernels)
        os.environ["MTPLX_CACHE"] = folder
        {"turns": turns, "soak": soak}[sys.argv[1]]()
