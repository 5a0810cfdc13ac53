"""What every protocol does: read a body, and write one stream of events in its own form."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import pydantic

from mtplx.files import suggestion
from mtplx.models.tokenizer import Tokenizer
from mtplx.replies.reader import Event
from mtplx.server.conversation import Conversation
from mtplx.stats import Piece, Result, Stats
from mtplx.types import Grammar, OptionError

Json = dict[str, Any]
Body = TypeVar("Body", bound=pydantic.BaseModel)

SPECULATIVE_KEYS = {
    "mode": "generation_mode",
    "depth": "depth",
    "type": "spec_type",
    "n_max": "spec_draft_n_max",
    "n_min": "spec_draft_n_min",
    "p_min": "spec_draft_p_min",
    "sampling": "spec_draft_sampling",
}
SHARED_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "reasoning_budget"),
    "cache_prompt",
)


class Failure(NamedTuple):
    status: int
    message: str
    overflow: tuple[int, int] | None = None  # the prompt's tokens and the context window


@dataclass
class Block:
    """A run of reasoning or text, or one tool call with its arguments as the text."""

    kind: str
    id: str
    name: str = ""
    text: str = ""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def frame(data: Json, named: bool = False) -> str:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


def validated(shape: type[Body], value: Any, where: str = "") -> Body:
    try:
        return shape.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        path = ".".join(filter(None, [where, *map(str, first["loc"])]))
        raise OptionError(f"{path}: {first['msg']}.") from None


def schema_grammar(schema: Any) -> Grammar:
    return Grammar("json_schema", json.dumps(schema), "The JSON schema")


def timings(stats: Stats) -> Json:
    """As llama.cpp names them."""
    return {
        "prompt_n": stats.prompt_tokens - stats.cached_tokens,
        "cache_n": stats.cached_tokens,
        "prompt_ms": stats.ttft_s * 1000,
        "prompt_per_second": stats.prompt_tok_s,
        "predicted_n": stats.generated_tokens,
        "predicted_ms": stats.decode_s * 1000,
        "predicted_per_second": stats.decode_tok_s,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }


class Extensions(pydantic.BaseModel):
    """Fields that every route takes. Unknown ones are ignored."""

    model: str | None = None
    stream: bool | None = None
    speculative: Json | None = None
    chat_template_kwargs: Json | None = None
    grammar: str | None = None
    json_schema: Json | None = None


class ProtocolHandler(ABC):
    """One request and its reply. A reply that is not streamed is made from the same events."""

    streams_overflow: ClassVar[bool] = False  # whether a too long prompt is told in the stream
    prompt: Conversation | str | list[int]

    def __init__(self, body: Json, model_name: str, tokenizer: Tokenizer) -> None:
        self.extensions = extensions = validated(Extensions, body)
        self.model, self.stream = extensions.model or model_name, bool(extensions.stream)
        self.tokenizer, self.created = tokenizer, int(time.time())
        self.blocks: list[Block] = []
        self.prompt_tokens = 0
        # A Grammar is never a path, so no request can make the server read a file.
        self.overrides: Json = {key: body.get(key) for key in SHARED_KEYS} | {
            "repetition_penalty": body.get("repetition_penalty", body.get("repeat_penalty")),
            "grammar": Grammar("gbnf", extensions.grammar) if extensions.grammar else None,
            "json_schema": None
            if extensions.json_schema is None
            else schema_grammar(extensions.json_schema),
        }
        if body.get("seed") == -1:  # llama.cpp's way to ask for a random one
            self.overrides["seed"] = None
        for key, value in (extensions.speculative or {}).items():
            if key not in SPECULATIVE_KEYS:
                raise OptionError(
                    f"speculative has no key {key[:40]!r}.{suggestion(key[:40], SPECULATIVE_KEYS)}"
                )
            self.overrides[SPECULATIVE_KEYS[key]] = value
        self.read(body)
        if isinstance(self.prompt, Conversation):
            self.prompt.variables = extensions.chat_template_kwargs or {}

    def limit_tokens(self, *limits: Any) -> None:
        """The first limit given; -1 means none."""
        self.overrides["max_tokens"] = next((n for n in limits if n not in (None, -1)), None)

    def relay(self, events: list[Event], piece: Piece) -> Iterable[str]:
        for kind, text in events:
            if kind == "call" or (
                kind != "arguments" and [b.kind for b in self.blocks[-1:]] != [kind]
            ):
                if self.blocks:
                    yield from self.close_block(self.blocks[-1])
                name = text if kind == "call" else ""
                self.blocks.append(Block(kind, new_id(""), name))
                yield from self.open_block(self.blocks[-1])
            if kind != "call":
                self.blocks[-1].text += text
                yield from self.extend_block(self.blocks[-1], text)
        if piece.result and self.blocks:
            yield from self.close_block(self.blocks[-1])

    def joined(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def open_block(self, block: Block) -> Iterable[str]:
        return ()

    def close_block(self, block: Block) -> Iterable[str]:
        return ()

    @abstractmethod
    def read(self, body: Json) -> None:
        """Set `prompt`, and add to `overrides`."""

    @abstractmethod
    def opening(self) -> Iterable[str]: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """A real event that says nothing, since some clients ignore comments."""

    @abstractmethod
    def extend_block(self, block: Block, text: str) -> Iterable[str]: ...

    @abstractmethod
    def closing(self, result: Result) -> Iterable[str]: ...

    @abstractmethod
    def whole(self, result: Result) -> Json: ...

    @staticmethod
    @abstractmethod
    def error(failure: Failure) -> Json: ...

    @abstractmethod
    def streamed_error(self, failure: Failure) -> Iterable[str]: ...
