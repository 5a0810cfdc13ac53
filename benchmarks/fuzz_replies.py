"""Fuzz the reply parsers for exceptions, for results that depend on chunking, and for slowness.

python benchmarks/fuzz_replies.py [SECONDS]
"""

import itertools
import random
import re
import sys
import time

from mtplx.replies import ReplyParser
from mtplx.replies.tool_formats import TOOL_CALL_FORMATS, ParameterTags, ToolCallFormat
from mtplx.stats import Piece, Result, Stats

TOOLS = {"sh": {"properties": {"a": {"type": "string"}, "b": {"type": ["array", "null"]}}}}
COMMON = [*"\n \"'\\{}[](),:=`<1", "```", "sh", "a:", '"a": ', '<|"|>', "text", "\\u00e9", "None"]
REPEATS, GROWTH = 100, 8
MAX_SLOWDOWN = 3  # for each character, when the input grows; quadratic time would give GROWTH


def fragments(tool_format: ToolCallFormat) -> list[str]:
    header = tool_format.start + "sh" + tool_format.after_name
    whole = [header, tool_format.end, tool_format.last, header + "{"]
    if isinstance(tags := tool_format.arguments, ParameterTags):
        openers = [tags.opener.format(key=key, is_string="true") for key in "ab"]
        whole += [*openers, header + openers[0], tags.closer + tags.gap]
    return whole * 3 + re.findall("<[^<>]*>", "".join(whole)) + COMMON


def parse(tool_format: ToolCallFormat, chunks: list[str], in_reasoning: bool) -> list[str]:
    parser = ReplyParser(tool_format.notations, TOOLS)
    pieces = [
        Piece(reasoning=chunk, is_reasoning=True) if in_reasoning else Piece(answer=chunk)
        for chunk in chunks
    ]
    result = Result(text="", tokens=[], finish_reason="stop", stats=Stats())
    pieces.append(Piece(result=result, is_reasoning=in_reasoning))
    events = [event for piece in pieces for event in parser.feed(piece)]
    runs = itertools.groupby(events, lambda event: event.kind)
    return [f"{kind}: {''.join(event.text for event in run)}" for kind, run in runs]


def slowdown(tool_format: ToolCallFormat, head: list[str], unit: list[str]) -> float:
    seconds = []
    for repeats in (REPEATS, REPEATS * GROWTH):
        started = time.thread_time()
        parse(tool_format, head + unit * repeats, False)
        seconds.append(time.thread_time() - started)
    return seconds[1] / seconds[0] / GROWTH


def main(seconds: float) -> int:
    chance, deadline, worst, count = random.Random(0), time.monotonic() + seconds, 0.0, 0
    while time.monotonic() < deadline:
        count += 1
        tool_format, in_reasoning = chance.choice(TOOL_CALL_FORMATS), chance.random() < 0.2
        chunks = chance.choices(fragments(tool_format), k=chance.randint(1, 30))
        whole = parse(tool_format, ["".join(chunks)], in_reasoning)
        if whole != parse(tool_format, list("".join(chunks)), in_reasoning):
            print(f"The result depends on chunking: {chunks!r} (reasoning: {in_reasoning})")
            return 1
        if count % 100 == 0:
            head, unit = chunks[:3], chunks[-chance.randint(1, 6) :]
            if (ratio := slowdown(tool_format, head, unit)) > worst:  # it may be noise
                ratio = min(ratio, slowdown(tool_format, head, unit))
            if (worst := max(worst, ratio)) > MAX_SLOWDOWN:
                print(f"{worst:.1f} times slower for each character: {head!r} + n * {unit!r}")
                return 1
    print(f"{count} replies, no fault; at worst {worst:.2f} times slower for each character")
    return 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if len(sys.argv) > 1 else 600))
