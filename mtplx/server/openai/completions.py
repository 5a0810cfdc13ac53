"""OpenAI's completions API, and what chat completions share with it."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import pydantic

from mtplx.chat.infill import Infill
from mtplx.replies.cursor import Event
from mtplx.server.openai.errors import error_body
from mtplx.server.openai.tools import format_grammar
from mtplx.server.protocol import (
    Block,
    Entry,
    Failure,
    Json,
    PromptInput,
    ProtocolHandler,
    new_id,
    sse_event,
    timings,
    validated,
)
from mtplx.stats import Logprob, Piece, Result, request_stats
from mtplx.types import OptionError

MAX_CHOICES = 32  # in one request: `n` times the number of prompts


class ResponseFormat(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None
    bare_schema: Json | None = pydantic.Field(None, alias="schema")


class CompletionBody(pydantic.BaseModel):
    n: int | None = pydantic.Field(None, ge=1, le=MAX_CHOICES)
    stream_options: Json | None = None
    response_format: ResponseFormat | None = None
    return_drafts: bool | None = None


def _is_one_prompt(value: Any) -> bool:
    is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
    return isinstance(value, str) or is_tokens


def _with_suffix(prompt: str | list[int], suffix: Any) -> PromptInput:
    if not suffix:
        return prompt
    if not (isinstance(prompt, str) and isinstance(suffix, str)):
        raise OptionError("With a suffix, both prompt and suffix must be strings.")
    return Infill(prompt, suffix)


class Completions(ProtocolHandler):
    """/v1/completions, and the base of the chat completions handler.

    The handler that reads the request writes choice 0, and a copy of it writes each other choice.
    """

    prefix, chunk_kind, whole_kind = "cmpl-", "text_completion", "text_completion"
    error = staticmethod(error_body)

    def read(self, body: Json) -> None:
        self.id, self.shared = new_id(self.prefix), validated(CompletionBody, body)
        self.set_max_tokens(body.get("max_completion_tokens"), body.get("max_tokens"))
        if wanted := self.shared.response_format:
            schema = (wanted.json_schema or {}).get("schema", wanted.bare_schema)
            self.set_format(format_grammar(wanted.type, schema))
        prompts, self._n = self.read_prompts(body), self.shared.n or 1
        self._count = len(prompts) * self._n
        if self._count > MAX_CHOICES:
            raise OptionError(
                f"n times the number of prompts is over the limit of {MAX_CHOICES} choices."
            )
        self.prompt, self.index = prompts[0], 0
        self._results: dict[int, Result] = {}  # by index; the copies share this
        self._others = [self._copy(i, prompts[i // self._n]) for i in range(1, self._count)]

    def read_prompts(self, body: Json) -> list[PromptInput]:
        given: Any = body.get("prompt")
        prompts = [given] if _is_one_prompt(given) else given
        if not (isinstance(prompts, list) and all(map(_is_one_prompt, prompts))):
            raise OptionError("prompt must be a string, a list of token ids, or a list of those.")
        if body.get("echo"):
            raise OptionError("echo is not supported.")
        self.overrides["logprobs"] = body.get("logprobs")
        return [_with_suffix(prompt, body.get("suffix")) for prompt in prompts]

    def _copy(self, index: int, prompt: PromptInput) -> Self:
        other = copy.copy(self)
        other.index, other.prompt, other.blocks = index, prompt, []
        return other

    def _by_prompt(self, values: list[Entry]) -> list[list[Entry]]:
        return [values[start : start + self._n] for start in range(0, self._count, self._n)]

    def choices(self) -> Sequence[Sequence[ProtocolHandler]]:
        return self._by_prompt([self, *self._others])

    def envelope(self, choice: Json | None) -> Json:
        """A stream chunk that holds `choice`."""
        choices = []
        if choice is not None:
            choices.append({"index": self.index, "logprobs": None, "finish_reason": None, **choice})
        return {
            "id": self.id,
            "object": self.chunk_kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def empty_choice(self) -> Json:
        """The content of a chunk that adds no text."""
        return {"text": ""}

    def opening(self) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        return sse_event(self.envelope(self.empty_choice()))

    def encode_events(self, events: list[Event], piece: Piece) -> Iterable[str]:
        yield from super().encode_events(events, piece)
        if piece.logprobs:
            yield sse_event(
                self.envelope({**self.empty_choice(), "logprobs": self.logprobs(piece.logprobs)})
            )
        if self.shared.return_drafts and piece.tokens:
            cut = piece.drafted_length
            drafts = {
                "drafted": piece.text[:cut],
                "verified": piece.text[cut:],
                "tokens": len(piece.tokens),
            }
            yield sse_event({**self.envelope(self.empty_choice()), "drafts": drafts})

    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        yield sse_event(self.envelope({"text": text}))

    def token_text(self, token: int) -> str:
        return self.tokenizer.decode([token])

    def logprobs(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self.token_text(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {self.token_text(token): value for token, value in e.top} for e in entries
            ],
        }

    def finish_reason(self, result: Result) -> str:
        if self.calls and result.finish_reason == "stop":
            return "tool_calls"
        return result.finish_reason

    def usage_fields(self) -> Json:
        """For the whole request, once every choice has ended."""
        stats = request_stats(self._by_prompt([self._results[i].stats for i in range(self._count)]))
        usage = {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.generated_tokens,
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        }
        return {"usage": usage, "timings": timings(stats)}

    def closing(self, result: Result) -> Iterable[str]:
        last = self.envelope({**self.empty_choice(), "finish_reason": self.finish_reason(result)})
        self._results[self.index] = result
        if len(self._results) < self._count:
            yield sse_event(last)
            return
        if (self.shared.stream_options or {}).get("include_usage"):
            yield sse_event(last)
            yield sse_event(self.envelope(None) | self.usage_fields())
        else:
            yield sse_event(last | {"timings": self.usage_fields()["timings"]})
        yield "data: [DONE]\n\n"

    def full_choice(self) -> Json:
        """The content of a reply that is not streamed."""
        return {"text": self.text_of_kind("text")}

    def _whole_choice(self) -> Json:
        result = self._results[self.index]
        return {
            "index": self.index,
            "logprobs": self.logprobs(result.logprobs) if result.logprobs else None,
            "finish_reason": self.finish_reason(result),
            **self.full_choice(),
        }

    def whole(self, result: Result) -> Json:
        self._results[0] = result
        choices = [choice._whole_choice() for choice in (self, *self._others)]
        whole = {"object": self.whole_kind, "choices": choices}
        return self.envelope(None) | whole | self.usage_fields()

    def streamed_error(self, failure: Failure) -> Iterable[str]:
        return sse_event(error_body(failure)), "data: [DONE]\n\n"
