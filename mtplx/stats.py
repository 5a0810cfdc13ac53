"""What a generation reports: pieces as they come, then the result and its statistics."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from mtplx.types import FinishReason, Message

_ADDITIVE = (
    *("prompt_tokens", "cached_tokens", "generated_tokens", "forwards", "drafting_rounds"),
    *("reasoning_tokens", "ttft_s", "decode_s", "decode_tokens"),
)


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


@dataclass(kw_only=True)
class Stats:
    backend: str = ""
    depth: int = 0  # the most draft tokens that the head may propose in a round
    ranks: int = 1
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, taken from the prefix cache
    generated_tokens: int = 0
    reasoning_tokens: int = 0
    forwards: int = 0  # forward passes that produced a token; plain decoding has one per token
    by_source: dict[str, DraftCounts] = field(default_factory=dict)
    drafting_rounds: int = 0
    # For each position in a draft: the rounds in which all earlier draft tokens were accepted, and
    # the rounds in which this one was accepted too.
    reached_by_depth: list[int] = field(default_factory=list)
    accepted_by_depth: list[int] = field(default_factory=list)
    ttft_s: float = 0.0
    decode_s: float = 0.0  # from the first token to the last
    decode_tokens: int = 0  # generated in that time

    def count_round(self, sources: Sequence[str], accepted: int) -> None:
        """Record one round. `sources` names the drafter of each of its draft tokens."""
        self.forwards += 1
        if sources:
            self.drafting_rounds += 1
        for depth, source in enumerate(sources):
            counts = self.by_source.setdefault(source, DraftCounts())
            counts.drafted += 1
            if depth < accepted:
                counts.accepted += 1
        for depth in range(min(len(sources), accepted + 1)):
            if depth == len(self.reached_by_depth):
                self.reached_by_depth.append(0)
                self.accepted_by_depth.append(0)
            self.reached_by_depth[depth] += 1
            if depth < accepted:
                self.accepted_by_depth[depth] += 1

    def __add__(self, other: "Stats") -> "Stats":
        """The sum of two generations' counts and times."""
        total = replace(other, by_source={})
        for name in _ADDITIVE:
            setattr(total, name, getattr(self, name) + getattr(other, name))
        for name in ("reached_by_depth", "accepted_by_depth"):
            pairs = zip_longest(getattr(self, name), getattr(other, name), fillvalue=0)
            setattr(total, name, [a + b for a, b in pairs])
        for source, counts in [*self.by_source.items(), *other.by_source.items()]:
            summed = total.by_source.setdefault(source, DraftCounts())
            summed.drafted += counts.drafted
            summed.accepted += counts.accepted
        return total

    @property
    def drafted(self) -> int:
        return sum(counts.drafted for counts in self.by_source.values())

    @property
    def accepted(self) -> int:
        return sum(counts.accepted for counts in self.by_source.values())

    @property
    def acceptance(self) -> float:
        return ratio(self.accepted, self.drafted)

    @property
    def acceptance_by_depth(self) -> list[float]:
        return list(map(ratio, self.accepted_by_depth, self.reached_by_depth))

    @property
    def tokens_per_forward(self) -> float:
        return ratio(self.generated_tokens, self.forwards)

    @property
    def mean_draft_length(self) -> float:
        return ratio(self.drafted, self.drafting_rounds)

    @property
    def decode_tok_s(self) -> float:
        return ratio(self.decode_tokens, self.decode_s)

    @property
    def prompt_tok_s(self) -> float:
        return ratio(self.prompt_tokens - self.cached_tokens, self.ttft_s)

    def to_dict(self) -> dict[str, Any]:
        names = """prompt_tokens generated_tokens forwards drafted accepted acceptance
            acceptance_by_depth tokens_per_forward mean_draft_length decode_tok_s prompt_tok_s
            ttft_s depth backend ranks cached_tokens"""
        sources = {source: asdict(counts) for source, counts in self.by_source.items()}
        return {name: getattr(self, name) for name in names.split()} | {"by_source": sources}

    def __str__(self) -> str:
        return (
            f"speculation: {self.tokens_per_forward:.2f} tokens/forward "
            f"({self.forwards} forwards per {self.generated_tokens} tokens) | "
            f"MTP acceptance {self.acceptance:.0%} ({self.accepted}/{self.drafted})"
        )


def request_stats(choices: Sequence[Sequence[Stats]]) -> Stats:
    """The sum over a request's choices, given for each prompt. A prompt is counted once."""
    total = Stats()
    for first, *others in choices:
        total += first
        for other in others:
            total += replace(other, prompt_tokens=0, cached_tokens=0, ttft_s=0.0)
    return total


class Logprob(NamedTuple):
    """A token's log probability, after penalties and masks and before temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    tokens: list[int]  # with the end token, if the model chose one
    finish_reason: FinishReason
    stats: Stats
    stop_string: str | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    reasoning: str = ""  # `text` again, split at the reasoning block and without its markers
    answer: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # they are not part of `answer`

    @property
    def message(self) -> Message:
        """The reply as a message, to go on with the conversation."""
        content = self.answer.lstrip() if self.reasoning else self.answer
        message: Message = {"role": "assistant", "content": content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning.strip()
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call_id,
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for call_id, name, arguments in self.tool_calls
            ]
        return message


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one round added. The last piece of a stream also has the whole `result`."""

    text: str = ""
    tokens: tuple[int, ...] = ()
    drafted: int = 0  # how many of the tokens, from the first, were accepted drafts
    drafted_length: int = 0  # the same, in characters of the text
    logprobs: tuple[Logprob, ...] = ()
    reasoning: str = ""  # `text` again, split at the reasoning block and without its markers
    answer: str = ""
    is_reasoning: bool = False  # whether the reasoning block is open after this piece
    result: Result | None = None
