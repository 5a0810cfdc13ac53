"""llama.cpp's fill-in-the-middle API, which llama.vim and llama.vscode use."""

import contextlib
from collections.abc import Iterable

import pydantic

from mtplx.chat.infill import ContextFile, Infill
from mtplx.server.openai.errors import ERROR_TYPES
from mtplx.server.protocol import (
    Block,
    Entries,
    Failure,
    Json,
    ProtocolHandler,
    sse_event,
    timings,
    validated,
)
from mtplx.stats import Result
from mtplx.types import LineLimits

MAX_CONTEXT_FILES = 1024
MAX_RESPONSE_FIELDS = 256


class ExtraFile(pydantic.BaseModel):
    text: str
    filename: str = "snippet"


class Body(pydantic.BaseModel):
    input_prefix: str
    input_suffix: str
    prompt: str | None = None  # the current line, up to the cursor
    input_extra: Entries[ExtraFile] | None = pydantic.Field(None, max_length=MAX_CONTEXT_FILES)
    n_indent: int | None = None
    t_max_predict_ms: pydantic.FiniteFloat | None = None
    response_fields: Entries[str] | None = pydantic.Field(None, max_length=MAX_RESPONSE_FIELDS)


def _selected(reply: Json, paths: list[str]) -> Json:
    """The values at paths such as `timings/prompt_n`. A path that names nothing is left out."""
    found = {}
    for path in paths:
        with contextlib.suppress(KeyError, TypeError):
            value = reply
            for key in path.split("/"):
                value = value[key]
            found[path] = value
    return found


class Infills(ProtocolHandler):
    """/infill."""

    def read(self, body: Json) -> None:
        request = validated(Body, body)
        self._response_fields = request.response_fields
        # A limit of 0 only fills the prefix cache. Prefill ends with one token, which is dropped.
        self._only_prefills = self.extensions.n_predict == 0
        self.set_max_tokens(1 if self._only_prefills else body.get("max_tokens"))
        self.prompt = Infill(
            request.input_prefix + (request.prompt or ""),
            request.input_suffix,
            tuple(ContextFile(file.filename, file.text) for file in request.input_extra or ()),
            LineLimits(
                min_indent=max(0, request.n_indent or 0),
                max_seconds=max(0, request.t_max_predict_ms or 0) / 1000,
            ),
            only_prefills=self._only_prefills,
        )

    def opening(self) -> Iterable[str]:
        return ()

    def _chunk(self, text: str) -> str:
        return sse_event({"index": 0, "content": text, "stop": False})

    def keep_alive(self) -> str:
        return self._chunk("")

    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        if not self._only_prefills:
            yield self._chunk(text)

    def closing(self, result: Result) -> Iterable[str]:
        yield sse_event(self._reply(result, ""))

    def whole(self, result: Result) -> Json:
        return self._reply(result, "" if self._only_prefills else result.text)

    def _stop_type(self, result: Result) -> str:
        if self._only_prefills or result.finish_reason == "length":
            return "limit"
        return "word" if result.stop_string else "eos"

    def _reply(self, result: Result, content: str) -> Json:
        stats = result.stats
        reply = {
            "index": 0,
            "content": content,
            "stop": True,
            "stop_type": self._stop_type(result),
            "stopping_word": result.stop_string or "",
            "model": self.model,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": 0 if self._only_prefills else stats.generated_tokens,
            # Editors show this and `n_ctx` as how full the context is.
            "tokens_cached": stats.prompt_tokens + stats.generated_tokens - 1,
            "generation_settings": {"n_ctx": self.context_window},
            "truncated": self.dropped_files > 0,
            "timings": timings(stats),
        }
        return _selected(reply, self._response_fields) if self._response_fields else reply

    @staticmethod
    def error(failure: Failure) -> Json:
        kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
        if failure.overflow:
            kind = "exceed_context_size_error"
        return {"error": {"code": failure.status, "message": failure.message, "type": kind}}

    def streamed_error(self, failure: Failure) -> Iterable[str]:
        yield sse_event(self.error(failure))
