"""Profile rounds on a CPU, with and without a server: python benchmarks/round.py [MODEL]"""

import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mtplx
from mtplx.background.listener import bind
from mtplx.bench.workloads import NEW_TEXT
from mtplx.commands.output import print_table
from mtplx.engine.output.processor import OutputProcessor
from mtplx.engine.round.batch import InFlight
from mtplx.kernels.cpu.registry import CpuKernels
from mtplx.server.guards import Access
from mtplx.server.run import http_server
from mtplx.server.service import Service
from mtplx.tuning.predict import measure_costs
from mtplx.tuning.timing import fixed

# The client runs in its own process, so that it does not compete for the server's GIL.
CLIENT = """import json, sys, urllib.request as web
url, mode, prompt = sys.argv[1:]
body = {"messages": [{"role": "user", "content": prompt}], "speculative": {"mode": mode},
        "max_tokens": 128, "temperature": 0, "stream": True}
list(web.urlopen(web.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})))
"""
MODES = ("ar", "mtp", "auto")
PARTS = ("draft", "verify", "sample", "Python", "detokenize", "HTTP")


class RoundProfiler:
    """Sums the time of each part of the decoding rounds.

    The kernels time themselves, and the remaining time is counted as Python.
    """

    def __init__(self, model: mtplx.Model) -> None:
        self.spent: Counter[str] = Counter()  # nanoseconds
        self._platform, engine = model.platform, model.engine
        self._finish, self._propose = engine.finish, engine.drafters.propose
        self._ended: tuple[int, int, int, int] | None = None
        self._overhead = 0  # nanoseconds spent reading the kernels' timers
        self.http_clock: Callable[[], int] = lambda: 0
        take_pieces = OutputProcessor.take_pieces

        def timed_take_pieces(output: OutputProcessor) -> Any:
            started, pieces = time.perf_counter_ns(), take_pieces(output)
            self.spent["detokenize"] += time.perf_counter_ns() - started
            return pieces

        timed = (engine, "finish", self.finish), (engine.drafters, "propose", self.propose)
        for owner, name, function in (*timed, (OutputProcessor, "take_pieces", timed_take_pieces)):
            setattr(owner, name, function)

    def _kernels(self) -> tuple[int, int]:
        kernels = self._platform.kernels
        assert isinstance(kernels, CpuKernels)
        started, seconds = time.perf_counter_ns(), kernels.library.seconds()
        sampling = seconds.pop("Sample", 0)
        reading = int(1e9 * sum(seconds.values())), int(1e9 * sampling)
        self._overhead += time.perf_counter_ns() - started
        return reading

    def propose(self, budgets: Any) -> Any:
        before, drafts = self._kernels()[0], self._propose(budgets)
        # A real round does not wait here. It separates the draft's time from the target's.
        self._platform.device.wait([draft.tokens for draft in drafts.values()], brief=True)
        self.spent["draft"] += self._kernels()[0] - before
        return drafts

    def finish(self, in_flight: InFlight) -> Any:
        outputs = self._finish(in_flight)
        ended = (*self._kernels(), time.perf_counter_ns() - self._overhead, self.http_clock())
        if self._ended and not in_flight.has_prefill:
            parts = zip(("passes", "sample", "whole", "HTTP"), self._ended, ended, strict=True)
            self.spent.update({name: after - before for name, before, after in parts}, rounds=1)
        self._ended = ended
        return outputs

    def row(self) -> dict[str, str]:
        spent, self.spent = self.spent, Counter()
        spent["verify"] = spent["passes"] - spent["draft"]
        spent["Python"] = spent["whole"] - sum(spent[k] for k in ("passes", "sample", "detokenize"))
        row = {part: f"{spent[part] / spent['rounds'] / 1e6:.2f}" for part in ("whole", *PARTS)}
        return row | {"outside_passes": f"{1 - spent['passes'] / spent['whole']:.1%}"}


def main() -> None:
    model, rows = mtplx.load(*sys.argv[1:2]), []
    options = replace(model.options(ignore_eos=True), speculation=replace(fixed(model, 1), depth=0))
    prompt = (model.encode(NEW_TEXT[0].content) * 8)[:128]
    costs = measure_costs(model, prompt, options, 10).by_rows
    print("Pass, by rows:", ", ".join(f"{n}: {s / costs[1]:.2f}x" for n, s in costs.items()))
    profiler, listener = RoundProfiler(model), bind("127.0.0.1", 0)
    for mode in MODES:
        for _, text in NEW_TEXT[:4]:
            # These replies are not cached, or the server's `auto` would copy them.
            model.generate(
                text, generation_mode=mode, max_tokens=128, temperature=0, cache_prompt=False
            )
        rows.append({"mode": mode, "served": "no", **profiler.row()})
    server = http_server(service := Service(model, 1, 1), Access(None, ("127.0.0.1",), ()))
    listener.listen()
    (http := threading.Thread(target=server.run, args=[[listener]])).start()
    profiler.http_clock = lambda: time.clock_gettime_ns(time.pthread_getcpuclockid(http.ident or 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
    for mode in MODES:
        for _, text in NEW_TEXT[:4]:
            subprocess.run([sys.executable, "-c", CLIENT, url, mode, str(text)], check=True)
        rows.append({"mode": mode, "served": "yes", **profiler.row()})
    server.should_exit = True
    service.engine_thread.stop()
    print("Milliseconds a round. HTTP is its own thread's processor time, beside the rest.")
    print_table(rows, list(rows[0]))


if __name__ == "__main__":
    main()
