"""Run the reply parser on text, without an engine."""

import itertools

from mtplx.replies import ReplyParser
from mtplx.replies.tool_formats import tool_format_of
from mtplx.stats import Piece, Result, Stats


def parser(template, tools):
    return ReplyParser(tool_format_of(template).notations, tools)


def parse(template, chunks, tools, finish_reason="stop"):
    """The events for an answer that comes in these chunks, with runs of one kind joined."""
    reader = parser(template, tools)
    result = Result(text="", tokens=[], finish_reason=finish_reason, stats=Stats())
    pieces = [*(Piece(answer=chunk) for chunk in chunks), Piece(result=result)]
    events = [event for piece in pieces for event in reader.feed(piece)]
    runs = itertools.groupby(events, lambda event: event.kind)
    return [(kind, "".join(event.text for event in run)) for kind, run in runs]
