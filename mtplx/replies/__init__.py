"""Split a reply into reasoning, text and tool calls as it streams."""

from functools import partial

from mtplx.models.tokenizer import Tokenizer
from mtplx.replies.reader import Event, Parsing, Reader
from mtplx.replies.tool_formats import JSON_CALLS, Schemas, tool_format_of


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer, is_reasoning: bool, schemas: Schemas) -> None:
        """`schemas` holds the tools that may be called.

        If it is empty, tool calls are left as text.
        """
        self._reader, self._schemas = Reader(), schemas
        self._tool_format = tool_format_of(tokenizer.template) or JSON_CALLS
        self._opener, self._closer = tokenizer.wrapped.think_start, tokenizer.wrapped.think_end
        self._parser = self._parse(is_reasoning)

    def feed(self, text: str, last: bool = False) -> list[Event]:
        """Add the next chunk of the reply, and return the events that it completes."""
        reader = self._reader
        reader.buffer += text
        reader.ended = last
        next(self._parser, None)
        events, reader.events = reader.events, []
        return events

    def _parse(self, thinking: bool) -> Parsing[None]:
        reader = self._reader
        call_openers = [self._tool_format.opener] if self._schemas else []
        if self._opener and not thinking:
            space = yield from reader.skip_space()
            thinking = yield from reader.skip(self._opener)
            if not thinking:
                reader.buffer = space + reader.buffer
        if thinking:
            yield from reader.skip_space()
            # Models sometimes start a call without closing their reasoning block.
            marker = yield from reader.stream_until(
                partial(reader.emit_trimmed, "reasoning"), self._closer, *call_openers
            )
            if marker and marker in call_openers:
                reader.buffer = marker + reader.buffer
            reader.pending_space = ""
            yield from reader.skip_space()
        sink = partial(reader.emit_trimmed if call_openers else reader.emit, "text")
        while (yield from reader.stream_until(sink, *call_openers)):
            yield from self._tool_format.parse(reader, self._schemas)
            if reader.last_kind != "text":
                yield from reader.skip_space()
        trailing, reader.pending_space = reader.pending_space, ""
        reader.emit("text", trailing)
