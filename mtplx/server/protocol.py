"""The base class of the HTTP protocols, and the helpers that they share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import pydantic

from mtplx.chat.content import ImageCollector, MarkImage
from mtplx.chat.conversation import Conversation
from mtplx.chat.infill import Infill
from mtplx.files import suggestion
from mtplx.models.tokenizer import Tokenizer
from mtplx.replies import ReplyParser
from mtplx.replies.cursor import Event
from mtplx.replies.whole_calls import parsed_arguments
from mtplx.stats import Piece, Result, Stats
from mtplx.types import Grammar, OptionError

Json = dict[str, Any]
PromptInput = Conversation | Infill | str | list[int]
Body = TypeVar("Body", bound=pydantic.BaseModel)
Entry = TypeVar("Entry")
# A list in a body. Without fail_fast, pydantic builds an error for every bad entry under the GIL.
Entries = Annotated[list[Entry], pydantic.Field(fail_fast=True)]

MAX_TEMPLATE_VARIABLES = 256
MAX_NAME_LENGTH = 4096  # each event repeats a model's name, and each tool its namespace's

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
    """An error to report to the client, before it is put in a protocol's shape."""

    status: int
    message: str
    overflow: tuple[int, int] | None = None  # the prompt's tokens and the context window
    param: str | None = None  # these two are for OpenAI's protocols
    code: str | None = None


CANCELLED = Failure(499, "Cancelled.")  # nginx's status for a client that has gone


@dataclass
class Block:
    """One part of a reply: reasoning, text, or a tool call whose `text` is its JSON arguments."""

    kind: str
    id: str
    name: str = ""
    text: str = ""

    @property
    def is_broken_call(self) -> bool:
        return self.kind == "call" and parsed_arguments(self.text) is None


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def sse_event(data: Json, named: bool = False) -> str:
    """One server-sent event. If `named`, it also has an `event:` line with the data's type."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


def validated(shape: type[Body], value: Any, where: str = "") -> Body:
    """Validate `value` as a pydantic model. The error names the first bad field."""
    try:
        return shape.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
        path = ".".join(filter(None, [where, *map(str, first["loc"])]))
        raise OptionError(f"{path}: {first['msg']}.") from None


def schema_grammar(schema: Any) -> Grammar:
    return Grammar("json_schema", json.dumps(schema), "The JSON schema")


def timings(stats: Stats) -> Json:
    """The `timings` object of a reply, with llama.cpp's keys."""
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
    """The fields that every route takes. Unknown fields are ignored."""

    model: str | None = pydantic.Field(None, max_length=MAX_NAME_LENGTH)
    stream: bool | None = None
    speculative: Json | None = None
    chat_template_kwargs: Json | None = pydantic.Field(None, max_length=MAX_TEMPLATE_VARIABLES)
    grammar: str | None = None
    json_schema: Json | None = None
    n_predict: int | None = None  # llama.cpp's name for the token limit


class ProtocolHandler(ABC):
    """Parses one request and formats its reply. Each protocol is a subclass.

    The reply is collected in `blocks` as it arrives. A streamed reply consists of the server-sent
    events from `opening`, then `open_block`, `extend_block` and `close_block` for each block, then
    `closing`. For a reply that is not streamed, those events are discarded and `whole` is sent.
    """

    media_type: ClassVar[str] = "text/event-stream"  # of a streamed reply
    streams_overflow: ClassVar[bool] = False  # report a too long prompt as a stream event
    prompt: PromptInput

    def __init__(
        self, body: Json, model_name: str, tokenizer: Tokenizer, sees_images: bool = True
    ) -> None:
        self.extensions = extensions = validated(Extensions, body)
        self.model, self.stream = model_name, bool(extensions.stream)
        self.tokenizer, self.created = tokenizer, int(time.time())
        self.sees_images, self.images = sees_images, ImageCollector()
        self.blocks: list[Block] = []
        self.prompt_tokens = 0
        self.parser: ReplyParser | None = None  # a raw prompt has none
        self.context_window = 0
        self.dropped_files = 0  # the context files of an `Infill` that did not fit
        self.overrides: Json = {key: body.get(key) for key in SHARED_KEYS}
        if "repetition_penalty" not in body:
            self.overrides["repetition_penalty"] = body.get("repeat_penalty")  # llama.cpp's name
        # A Grammar is never a path, so no request can make the server read a file.
        grammar, schema = extensions.grammar, extensions.json_schema
        self.overrides["grammar"] = Grammar("gbnf", grammar) if grammar else None
        self.overrides["json_schema"] = None if schema is None else schema_grammar(schema)
        for key, value in (extensions.speculative or {}).items():
            if key not in SPECULATIVE_KEYS:
                raise OptionError(
                    f"speculative has no key {key[:40]!r}.{suggestion(key[:40], SPECULATIVE_KEYS)}"
                )
            self.overrides[SPECULATIVE_KEYS[key]] = value
        self.read(body)
        if isinstance(self.prompt, Conversation):
            self.prompt.images = self.images.sources
            self.prompt.check_size()
            self.prompt.variables = extensions.chat_template_kwargs or {}

    def marker_for(self, where: str) -> MarkImage | None:
        """What `text_of` takes for one place of the request. A model that cannot see has none."""
        return self.images.marker_for(where) if self.sees_images else None

    @property
    def image_bytes(self) -> int:
        """How much of the request is images."""
        given = (source.given for source in self.images.sources.values())
        return sum(len(text) for text in given if isinstance(text, str))

    def choices(self) -> Sequence[Sequence["ProtocolHandler"]]:
        """For each of the request's prompts, a handler for each reply that it asks for."""
        return [[self]]

    def set_format(self, grammar: Grammar | None) -> None:
        """Apply the protocol's own response format. Plain text leaves `json_schema` in force."""
        if grammar:
            self.overrides["json_schema"] = grammar

    def set_max_tokens(self, *limits: Any) -> None:
        """Use the first of `limits` that is set. None and -1 mean that it is not."""
        limits = (*limits, self.extensions.n_predict)
        self.overrides["max_tokens"] = next((n for n in limits if n not in (None, -1)), None)

    def encode(self, piece: Piece) -> str:
        """Parse one piece of the reply, and return its server-sent events."""
        events = self.parser.feed(piece) if self.parser else [Event("text", piece.text)]
        return "".join(self.encode_events([event for event in events if event.text], piece))

    def encode_events(self, events: list[Event], piece: Piece) -> Iterable[str]:
        """Add the reply parser's events to `blocks`, and yield the server-sent events for them."""
        for kind, text in events:
            if self._starts_block(kind):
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

    def _starts_block(self, kind: str) -> bool:
        if kind == "call":
            return True
        if kind == "arguments":
            return False
        return not self.blocks or self.blocks[-1].kind != kind

    def text_of_kind(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def open_block(self, block: Block) -> Iterable[str]:
        """The events that announce a new block."""
        return ()

    def close_block(self, block: Block) -> Iterable[str]:
        """The events that end a block."""
        return ()

    @abstractmethod
    def read(self, body: Json) -> None:
        """Parse the protocol's own fields: set `prompt`, and add settings to `overrides`."""

    @abstractmethod
    def opening(self) -> Iterable[str]:
        """The events that start a stream."""

    @abstractmethod
    def keep_alive(self) -> str:
        """An event with no content. It cannot be an SSE comment, which some clients ignore."""

    @abstractmethod
    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        """The events that add `text` to a block."""

    @abstractmethod
    def closing(self, result: Result) -> Iterable[str]:
        """The events that end a stream."""

    @abstractmethod
    def whole(self, result: Result) -> Json:
        """The body of a reply that is not streamed."""

    @staticmethod
    @abstractmethod
    def error(failure: Failure) -> Json:
        """The body of an error response."""

    @abstractmethod
    def streamed_error(self, failure: Failure) -> Iterable[str]:
        """The events that end a stream with an error."""
