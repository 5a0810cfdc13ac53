"""Compare configurations from the logs of mtplx and llama-server."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mtplx.files import encoding_of
from mtplx.stats import ratio
from mtplx.tuning.results import Row
from mtplx.types import OptionError

MAX_LINE_LENGTH = 4096  # characters; a longer line is read in parts, and is never one that we parse
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_COUNT = r"(\d{1,15})"
_DECIMAL = r"(\d{1,15}(?:[.,]\d{1,15})?)"
# Each pattern runs to the end of its last figure, so a line that was cut off matches nothing.
_MTPLX_REQUEST = re.compile(
    rf"MTP acceptance \d+% \({_COUNT}/{_COUNT}\) \| [\d.]+ tok/s \({_COUNT} in {_DECIMAL} s\)"
    rf" \| {_COUNT} drafts \| first token [\d.]+ s \| (model=.*);"
)
_LLAMA_TIME = re.compile(rf"(?<!prompt )eval time = +{_DECIMAL} ms / +{_COUNT} (?:tokens|runs)")
_LLAMA_DRAFTS = re.compile(
    rf"draft acceptance(?: rate)? = +{_DECIMAL} \( *{_COUNT} accepted / +{_COUNT} generated\)"
    rf"(?:, mean len = +(\d{{1,15}}[.,]\d\d))?"
)


@dataclass
class Totals:
    requests: int = 0
    tokens: int = 0
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    rounds: float = 0.0  # rounds that had drafts, in requests whose log line gives that number
    drafted_in_rounds: int = 0  # the draft tokens of those rounds

    def add_request(self, tokens: int, seconds: float) -> None:
        self.requests += 1
        self.tokens += tokens
        self.seconds += seconds

    def add_drafts(self, accepted: int, drafted: int, rounds: float) -> None:
        self.accepted += accepted
        self.drafted += drafted
        self.rounds += rounds
        self.drafted_in_rounds += drafted if rounds else 0


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, encoding_of(raw.peek(2)), errors="replace")
            while line := file.readline(MAX_LINE_LENGTH):
                yield _COLOUR.sub("", line)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error


def _read(path: Path) -> dict[str, Totals]:
    """Totals for each configuration in a log.

    Each mtplx line names its configuration, and a llama-server log counts as one.
    """
    found: dict[str, Totals] = {}
    for line in _lines(path):
        if match := _MTPLX_REQUEST.search(line):
            totals = found.setdefault(match[6], Totals())
            totals.add_request(int(match[3]), _number(match[4]))
            totals.add_drafts(int(match[1]), int(match[2]), int(match[5]))
        elif match := _LLAMA_TIME.search(line):
            milliseconds = _number(match[1])
            found.setdefault("llama-server", Totals()).add_request(
                int(match[2]), milliseconds / 1000
            )
        elif match := _LLAMA_DRAFTS.search(line):
            accepted, mean = int(match[2]), _number(match[4] or "1")
            rounds = ratio(accepted, max(0, mean - 1))  # its mean length is 1 + accepted / rounds
            found.setdefault("llama-server", Totals()).add_drafts(accepted, int(match[3]), rounds)
    if not found:
        raise OptionError(f"{path} has no finished requests. Give a log of mtplx or llama-server.")
    return found


def compare(paths: Sequence[Path]) -> list[Row]:
    """A row for each configuration in each log, with its speedup over the first row."""
    rows: list[Row] = []
    for path in paths:
        for configuration, totals in _read(path).items():
            speed, first = ratio(totals.tokens, totals.seconds), rows[0] if rows else None
            before = first["configuration"].split() if first else []
            rows.append(
                {
                    "log": str(path),
                    "configuration": configuration,
                    "differs": " ".join(
                        part for part in configuration.split() if part not in before
                    ),
                    "requests": totals.requests,
                    "tokens": totals.tokens,
                    "tok_s": speed,
                    "speedup": ratio(speed, first["tok_s"] if first else speed),
                    "acceptance": totals.accepted / totals.drafted if totals.drafted else None,
                    "mean_draft_length": ratio(totals.drafted_in_rounds, totals.rounds) or None,
                }
            )
    return rows
