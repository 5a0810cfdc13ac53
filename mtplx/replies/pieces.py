"""Take the tool calls out of a reply's pieces, for callers in Python."""

from dataclasses import replace

from mtplx.replies import ReplyParser
from mtplx.replies.whole_calls import broken_call_text, numbered_call_id, parsed_arguments
from mtplx.stats import Piece, ToolCall


class CallCollector:
    def __init__(self, parser: ReplyParser, earlier_calls: int) -> None:
        """The ids of new calls are numbered after the conversation's `earlier_calls`."""
        self._parser, self._earlier_calls = parser, earlier_calls
        self._reasoning = self._answer = ""
        self._calls: list[tuple[str, list[str]]] = []  # each name, and the parts of its arguments

    def parsed(self, piece: Piece) -> Piece:
        """The piece without calls in its `reasoning` and `answer`. The result has the calls."""
        reasoning = answer = ""
        for kind, text in self._parser.feed(piece):
            if kind == "call":
                self._calls.append((text, []))
            elif kind == "arguments":
                self._calls[-1][1].append(text)
            elif kind == "reasoning":
                reasoning += text
            else:
                answer += text
        result = piece.result
        calls, broken = self._finished_calls() if result else ([], "")
        answer += broken
        self._reasoning += reasoning
        self._answer += answer
        if result:
            result = replace(
                result, reasoning=self._reasoning, answer=self._answer, tool_calls=calls
            )
        return replace(piece, reasoning=reasoning, answer=answer, result=result)

    def _finished_calls(self) -> tuple[list[ToolCall], str]:
        """The complete calls, and the text that stands for any that were cut short."""
        calls: list[ToolCall] = []
        broken = ""
        for name, parts in self._calls:
            text = "".join(parts)
            if (arguments := parsed_arguments(text)) is None:
                broken += broken_call_text(name, text)
            else:
                call_id = numbered_call_id(self._earlier_calls + len(calls))
                calls.append(ToolCall(call_id, name, arguments))
        return calls, broken
