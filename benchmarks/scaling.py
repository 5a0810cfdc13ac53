"""Measure time and memory as the prompt, the reply, the clients and the log each grow tenfold.

python benchmarks/scaling.py [options of mtplx serve]

It runs only on Linux.
"""

import argparse
import inspect
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from servers import mtplx_serve

from mtplx.bench.logs import compare

SOURCE = inspect.getsource(argparse)


def main() -> None:
    def complete(characters: int, tokens: int) -> None:
        body = {"prompt": SOURCE[:characters], "max_tokens": tokens, "ignore_eos": True}
        body |= {"speculative": {"mode": "mtp"}, "cache_prompt": False, "seed": 0}
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=600).raise_for_status()

    def clients(count: int) -> None:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda _: complete(40, 16), range(count)))

    def report(lines: int) -> None:
        with tempfile.NamedTemporaryFile("w") as log:
            log.writelines("eval time = 20.0 ms / 1 tokens\n" for _ in range(lines))
            log.flush()
            compare([Path(log.name)])

    jobs: dict[str, tuple[int, Callable[[int], None]]] = {
        "characters of prompt": (800, lambda size: complete(size, 1)),
        "tokens of reply": (100, lambda size: complete(40, size)),
        "clients": (3, clients),
        "lines of log": (30_000, report),
    }
    with mtplx_serve(*sys.argv[1:]) as server:
        complete(40, 16)
        for name, (size, job) in jobs.items():
            figures = []
            for scaled in (size, 10 * size):
                started = time.perf_counter()
                job(scaled)
                seconds, held = time.perf_counter() - started, server.megabytes("VmRSS")
                figures.append(f"{scaled}: {seconds:.2f} s, server at {held:.0f} MB")
            print(f"{name}: {'; '.join(figures)}")


if __name__ == "__main__":
    main()
