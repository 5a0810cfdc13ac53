"""Compare this checkout's decoding speed with another's, interleaved and timed from the client.

git worktree add ../release COMMIT
python benchmarks/vs_checkout.py ../release
"""

import argparse
from pathlib import Path

from servers import mtplx_serve

from mtplx.bench import peers, workloads
from mtplx.commands.output import print_table
from mtplx.tuning import statistics
from mtplx.tuning.results import Row, interval
from mtplx.tuning.timing import Timing, rotated
from mtplx.types import Options, Sampling

THIS, OTHER = "this", "other"
SPECULATION = {"ar": {"mode": "ar"}, "mtp": {"mode": "mtp", "depth": 2}, "auto": {"mode": "auto"}}


def compare(urls: dict[str, str], mode: str, prompts: list[str], options: Options) -> Row:
    sides = {
        name: peers.server_side(url, speculative=SPECULATION[mode]) for name, url in urls.items()
    }

    def time_reply(name: str, prompt: str) -> Timing:
        counts = sides[name]([{"role": "user", "content": prompt}], options)
        return peers.decode_time(counts)

    for name in sides:
        time_reply(name, "Count to thirty.")
    samples = [
        {name: time_reply(name, prompt) for name in rotated([THIS, OTHER], number)}
        for number, prompt in enumerate(prompts)
    ]
    return {
        "mode": mode,
        "tok_s": statistics.speed(samples, THIS).value,
        **interval("speedup", statistics.speedup(samples, THIS, OTHER)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="The folder of the other checkout.")
    parser.add_argument("--model", default="smollm2-360m")
    parser.add_argument("--modes", nargs="+", choices=SPECULATION, default=list(SPECULATION))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    if not (arguments.other / "mtplx" / "__main__.py").is_file():
        parser.error(f"{arguments.other} is not a checkout of mtplx.")

    prompts = [*workloads.CODE, *workloads.PROSE] * arguments.repeats
    sampling = Sampling(temperature=arguments.temperature, seed=0)
    options = Options(sampling=sampling, max_tokens=arguments.tokens)
    flags = "--model", arguments.model, "--no-cache-prompt", "--disk-cache", "off"
    with (
        mtplx_serve(*flags, checkout=Path(__file__).parent.parent) as this,
        mtplx_serve(*flags, checkout=arguments.other) as other,
    ):
        urls = {THIS: this.url, OTHER: other.url}
        rows = [compare(urls, mode, prompts, options) for mode in arguments.modes]
    print_table(rows, ["mode", "tok_s", "speedup"])


if __name__ == "__main__":
    main()
