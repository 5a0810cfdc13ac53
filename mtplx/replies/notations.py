"""How each model family writes a tool call, with the usual drift from it."""

from typing import Literal, NamedTuple

import regex

from mtplx.replies.cursor import Pattern, patterns
from mtplx.replies.strings import Delimiters

DSML = "｜DSML｜"
_NAME = r"(?P<name>[^\s<>{}()\"`]+)"
_KEY = r"(?P<key>[^<>\n]+)"


class Tags(NamedTuple):
    """The patterns of a notation that has a pair of tags for each parameter."""

    parameters: tuple[tuple[Pattern, Delimiters], ...]  # each opener, and what ends its value
    closer: Pattern  # of a value
    end: Pattern  # of the parameters


class Notation(NamedTuple):
    # The starts of a call. Each captures the tool's `name`, unless that is inside the JSON.
    headers: tuple[Pattern, ...]
    arguments: Tags | Literal["literal", "json_call"]
    footers: tuple[Pattern, ...]  # each may come after the arguments, in this order


def _qwen_delimiters(newline: str) -> Delimiters:
    """A value that starts on a new line also ends on one. `newline` is empty for any other."""
    opener, closer = rf"<parameter={_KEY}>", (newline or r"\n?") + "</parameter>"
    return Delimiters(
        first_character=regex.compile(r"[<\n]"),
        before_parameter=patterns(rf"{closer}\s*{opener}"),
        before_end=patterns(
            rf"{closer}\s*</function>", r"(?:</parameter>)?\n</function>(?=\n</tool_call>)"
        ),
        drift_before_parameter=patterns(rf"(?:</parameter>\s*|(?<!>))\n{opener}"),
        drift=patterns(
            r"\n?</parameter>\s*(?:</function>|</tool_call>|<parameter=|\Z)",
            r"\n?</function>\s*(?:</tool_call>|\Z)",
        ),
        opener=regex.compile(rf"{newline}{opener}"),
        closer=regex.compile(closer),
        empty_example=patterns(r"<function=[^<>\n]+>\n</function>"),
    )


QWEN = Notation(
    headers=patterns(
        rf"(?:<tool_call>\s*)?<function={_NAME}>(?=\s*(?:<parameter=|</function>|</tool_call>))"
    ),
    arguments=Tags(
        parameters=(
            (regex.compile(rf"\s*<parameter={_KEY}>\n"), _qwen_delimiters(r"\n")),
            (regex.compile(rf"\s*<parameter={_KEY}>"), _qwen_delimiters("")),
        ),
        closer=regex.compile(r"\n?</parameter>"),
        end=regex.compile(r"\s*(?:</function>|</tool_call>)"),
    ),
    footers=patterns(r"\s*</tool_call>"),
)
_GLM_DELIMITERS = Delimiters(
    first_character=regex.compile("<"),
    before_parameter=patterns(rf"</arg_value>\s*<arg_key>{_KEY}</arg_key>"),
    before_end=patterns(r"</arg_value>\s*</tool_call>"),
    drift_before_parameter=(),
    drift=patterns(r"</arg_value>\s*\Z", "</tool_call>"),
    opener=regex.compile(r"</arg_key>\s*<arg_value>"),
    closer=regex.compile("</arg_value>"),
)
GLM = Notation(
    headers=patterns(rf"<tool_call>\n*{_NAME}(?=\s*(?:<arg_key>|</tool_call>))"),
    arguments=Tags(
        parameters=(
            (regex.compile(rf"\s*<arg_key>{_KEY}</arg_key>\s*<arg_value>"), _GLM_DELIMITERS),
            (regex.compile(rf"\s*<arg_key>{_KEY}</arg_key>"), _GLM_DELIMITERS),
        ),
        closer=_GLM_DELIMITERS.closer,
        end=regex.compile(r"\s*</tool_call>"),
    ),
    footers=(),
)
_DSML_OPENER = rf'<{DSML}parameter name="(?P<key>[^"\n]+)"(?: string="(?P<is_string>\w+)")?>'
_DSML_CLOSER = f"</{DSML}parameter>"
_DSML_DELIMITERS = Delimiters(
    first_character=regex.compile("<"),
    before_parameter=patterns(rf"{_DSML_CLOSER}\s*{_DSML_OPENER}"),
    before_end=patterns(rf"{_DSML_CLOSER}\s*</{DSML}invoke>"),
    drift_before_parameter=(),
    drift=patterns(rf"{_DSML_CLOSER}\s*\Z", f"</{DSML}invoke>"),
    opener=regex.compile(_DSML_OPENER),
    closer=regex.compile(_DSML_CLOSER),
)
DEEPSEEK_DSML = Notation(
    headers=patterns(rf'(?:<{DSML}function_calls>\s*)?<{DSML}invoke name="{_NAME}">'),
    arguments=Tags(
        parameters=((regex.compile(rf"\s*{_DSML_OPENER}"), _DSML_DELIMITERS),),
        closer=_DSML_DELIMITERS.closer,
        end=regex.compile(rf"\s*</{DSML}invoke>"),
    ),
    footers=patterns(rf"\s*</{DSML}function_calls>"),
)
GEMMA = Notation(
    headers=patterns(rf"<\|tool_call>\n*(?:call:)?{_NAME}(?=[{{(])"),
    arguments="literal",
    footers=patterns(r"\s*<tool_call\|>", r"<\|tool_response>"),
)
_DEEPSEEK_OPENER = r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
DEEPSEEK = Notation(
    headers=patterns(
        rf"{_DEEPSEEK_OPENER}function<｜tool▁sep｜>{_NAME}\s*```json(?=\s*\{{)",  # R1
        rf"{_DEEPSEEK_OPENER}{_NAME}<｜tool▁sep｜>(?=\s*\{{)",
    ),
    arguments="literal",
    footers=patterns(r"\s*```(?=\s*<｜)", r"\s*<｜tool▁call▁end｜>", r"\s*<｜tool▁calls▁end｜>"),
)
JSON = Notation(
    headers=patterns(r"<tool_call>\s*\{"),
    arguments="json_call",
    footers=patterns(r"\s*</tool_call>"),
)
