"""What every harness is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mtplx.bench.workloads import BY_KIND, NEW_TEXT
from mtplx.model import Model
from mtplx.settings.resolve import check_depth
from mtplx.tuning.prompts import Prompt
from mtplx.tuning.race import PLAIN
from mtplx.tuning.results import Row, setting_row
from mtplx.tuning.timing import InterleavedBenchmark, PairedSample
from mtplx.types import Options, Speculation

REPLY_TOKENS = 160


class Run(NamedTuple):
    """Several settings' turns over the same prompts."""

    samples: list[PairedSample]
    benchmark: InterleavedBenchmark

    def row(self, setting: Speculation) -> Row:
        records = self.benchmark.records
        same = records[setting].replies == records[PLAIN].replies
        return {**setting_row(self.samples, setting, records[setting].total), "same_text": same}


@dataclass(frozen=True, kw_only=True)
class Bench:
    model: Model
    prompts: Sequence[Prompt] = ()  # the user's, in place of the workloads
    depths: Sequence[int] = ()
    sizes: Sequence[int] = ()  # lengths, contexts or streams, in place of the harness's own
    repeats: int = 1
    peers: Mapping[str, str] | None = None
    progress: Callable[[str], None] = lambda stage: None

    def options(self, **overrides: Any) -> Options:
        """One seed, so that every side writes the same text."""
        settings = self.model.settings
        defaults = {"max_tokens": settings.max_tokens or REPLY_TOKENS, "seed": settings.seed or 0}
        return self.model.options(**defaults | overrides)

    def drafting(self, **overrides: Any) -> Speculation:
        return self.model.options(**overrides).speculation

    def head_at_depth(self) -> Speculation:
        """The head alone, held at the depth that serving would use."""
        chosen = self.drafting(generation_mode="mtp")
        return replace(
            chosen, steering="fixed", depth=chosen.depth or self.model.files.depth_default
        )

    def swept_depths(self) -> list[int]:
        files, experimental = self.model.files, self.model.settings.experimental
        self.drafting(generation_mode="mtp")  # says why, if there is no head
        depths = sorted(set(self.depths or range(files.depth_max + 1)) - {0})
        check_depth(max(depths, default=0), self.model.defaults, experimental)
        return depths

    def mixed(self) -> Sequence[Prompt]:
        return self.prompts or NEW_TEXT

    def workloads(self, *kinds: str) -> Iterator[tuple[str, Sequence[Prompt]]]:
        """The user's prompts by their kind, or the named workloads; "new" is code and prose."""
        for kind in dict.fromkeys(prompt.kind for prompt in self.prompts) or kinds:
            own = [prompt for prompt in self.prompts if prompt.kind == kind]
            yield kind, own or (NEW_TEXT[:4] if kind == "new" else BY_KIND[kind])

    def run(
        self,
        settings: Sequence[Speculation],
        prompts: Sequence[Any],
        options: Options | None = None,
    ) -> Run:
        """Plain decoding always runs too. `prompts` are Prompts or token ids."""
        compared = list(dict.fromkeys([PLAIN, *settings]))
        encoded = [self.model.encode(p.content if isinstance(p, Prompt) else p) for p in prompts]
        benchmark = InterleavedBenchmark(self.model, options or self.options())
        samples: list[PairedSample] = []
        benchmark.warm(compared, encoded[0][-32:])
        for number, prompt in enumerate(encoded * self.repeats, start=1):
            self.progress(f"Prompt {number} of {len(encoded) * self.repeats}")
            samples += benchmark.samples(prompt, lambda: compared)
        return Run(samples, benchmark)


class Chart(NamedTuple):
    """The columns that a plot draws."""

    x: str
    y: str
    series: str | None = None  # the column with a line for each value
    panel: str | None = None  # the column with a panel for each value


class Harness(NamedTuple):
    measure: Callable[[Bench], list[Row]]
    columns: tuple[str, ...]  # of the table
    x: str  # this and the rest are the fields of its `Chart`
    y: str = "speedup"
    series: str | None = None
    panel: str | None = None

    @property
    def chart(self) -> Chart:
        return Chart(self.x, self.y, self.series, self.panel)
