"""Take the tool calls out of a reply's pieces, for callers in Python."""

import contextlib
import json
from dataclasses import replace

from mtplx.replies import ReplyParser
from mtplx.stats import Piece, ToolCall


class CallCollector:
    def __init__(self, parser: ReplyParser, earlier_calls: int) -> None:
        """Calls are numbered on from the conversation's `earlier_calls`. Random ids would change
        the next prompt, and so the text that a seed gives."""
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
        """The whole calls, and as text any that was cut short, since that must not be run."""
        calls: list[ToolCall] = []
        broken = ""
        for name, parts in self._calls:
            text, arguments = "".join(parts), None
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(text)
            if isinstance(arguments, dict):
                call_id = f"call{self._earlier_calls + len(calls):05}"  # Mistral wants 9 characters
                calls.append(ToolCall(call_id, name, arguments))
            else:
                broken += f"\n{name}({text}"
        return calls, broken
