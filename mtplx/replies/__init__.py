"""Split a reply into reasoning, text and tool calls as it streams."""

from collections.abc import Sequence
from functools import partial

from mtplx.engine.output.reasoning import state_after_prompt
from mtplx.models.tokenizer import Tokenizer
from mtplx.replies.reader import Event, Reader, Waiting
from mtplx.replies.tool_formats import JSON_CALLS, Schemas, tool_format_of
from mtplx.types import Message


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], schemas: Schemas) -> None:
        """Calls are looked for only when there are tools."""
        self._reader, self._schemas = Reader(), schemas
        self._tool_format = tool_format_of(tokenizer.template) or JSON_CALLS
        self._opener, self._closer = tokenizer.wrapped.think_start, tokenizer.wrapped.think_end
        self._parser = self._parse(state_after_prompt(prompt, tokenizer).is_open)

    def feed(self, text: str, last: bool = False) -> list[Event]:
        reader = self._reader
        reader.buffer += text
        reader.ended = last
        next(self._parser, None)
        events, reader.events = reader.events, []
        return events

    def _parse(self, thinking: bool) -> Waiting[None]:
        reader = self._reader
        calls = [self._tool_format.opener] if self._schemas else []
        if self._opener and not thinking:
            space = yield from reader.space()
            if not (thinking := (yield from reader.take(self._opener))):
                reader.buffer = space + reader.buffer
        if thinking:
            yield from reader.space()
            # Models sometimes start a call without closing their thoughts.
            marker = yield from reader.stream(
                partial(reader.emit_trimmed, "reasoning"), self._closer, *calls
            )
            reader.buffer, reader.held = (marker if marker in calls else "") + reader.buffer, ""
            yield from reader.space()
        sink = partial(reader.emit_trimmed if calls else reader.emit, "text")
        while (yield from reader.stream(sink, *calls)):
            yield from self._tool_format.parse(reader, self._schemas)
            if reader.last_kind != "text":
                yield from reader.space()
        trailing, reader.held = reader.held, ""
        reader.emit("text", trailing)


def whole_reply(tokenizer: Tokenizer, prompt: Sequence[int], text: str) -> Message:
    """A finished reply as the message to put in the history."""
    events = ReplyParser(tokenizer, prompt, {}).feed(text, last=True)
    reasoning, content = (
        "".join(e.text for e in events if e.kind == k) for k in ("reasoning", "text")
    )
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}
