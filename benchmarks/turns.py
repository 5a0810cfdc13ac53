"""Measure the server's CPU time for a short turn as a conversation grows. Linux only.

python benchmarks/turns.py [--checkout FOLDER] [options of mtplx serve]

Attention and tokenizing must grow with the context. To tell that from work that grows with the
number of turns, the last turns are also timed on a server that got the history in one request.
"""

import argparse
import statistics
import time
import uuid
from pathlib import Path

import httpx
from servers import Server, mtplx_serve

TURNS, EARLY, TIMED = 300, 10, 21


def cpu_seconds(server: Server) -> float:
    """From the process's own CPU clock, whose id Linux derives from the process id."""
    return time.clock_gettime((~server.pid << 3) | 2)


def converse(server: Server, first_turn: int) -> dict[int, tuple[float, int]]:
    """The CPU milliseconds and prompt tokens of each turn from `first_turn` on."""
    messages = [{"role": "system", "content": uuid.uuid4().hex}]  # so that nothing is on disk yet
    client, measured = httpx.Client(base_url=server.url, timeout=600), {}
    for turn in range(1, TURNS + TIMED):
        messages.append({"role": "user", "content": f"Say {turn}."})
        if turn >= first_turn:
            before = cpu_seconds(server)
            body = {"messages": messages, "max_tokens": 1}
            reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            time.sleep(0.02)  # the turn is cached after its reply is sent
            measured[turn] = 1000 * (cpu_seconds(server) - before), reply["usage"]["prompt_tokens"]
        messages.append({"role": "assistant", "content": str(turn)})
    return measured


def show(label: str, measured: dict[int, tuple[float, int]], turn: int) -> None:
    median = statistics.median(measured[each][0] for each in range(turn, turn + TIMED))
    print(f"{label}: {median:.1f} ms of CPU time at {measured[turn][1]} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", type=Path, help="run the server from this folder")
    arguments, options = parser.parse_known_args()
    with mtplx_serve(*options, checkout=arguments.checkout) as server:
        measured = converse(server, 1)
        show(f"turn {EARLY}", measured, EARLY)
        show(f"turn {TURNS}", measured, TURNS)
    with mtplx_serve(*options, checkout=arguments.checkout) as server:
        show(f"turn {TURNS}, history sent at once", converse(server, TURNS - 1), TURNS)


if __name__ == "__main__":
    main()
