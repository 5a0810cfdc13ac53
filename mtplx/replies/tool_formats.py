"""The tool call formats that we know: how each is read, and how its template writes it."""

from typing import Literal, NamedTuple

from mtplx.replies import notations
from mtplx.replies.notations import DSML, Notation


class ParameterTags(NamedTuple):
    opener: str  # with {key}, and perhaps {is_string}
    closer: str
    gap: str  # before each opener and the call's end; `after_name` ends with the first one


class ToolCallFormat(NamedTuple):
    """A call is `start`, the name, `after_name`, the arguments and `end`."""

    marker: str  # a string by which its rendered calls are recognised
    notations: tuple[Notation, ...]  # its own, then those that its models drift into
    opener: str  # the marker with which `start` begins
    start: str
    after_name: str
    arguments: ParameterTags | Literal["json", "gemma"]
    end: str
    between_calls: str = "\n"  # where there is a `last`, only the first call has the opener
    last: str = ""  # after all the calls


JSON_CALLS = ToolCallFormat(
    "<tool_call>",
    (notations.JSON,),
    "<tool_call>",
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    "json",
    "}\n</tool_call>",
)
_QWEN = ToolCallFormat(
    "<function=",
    (notations.QWEN, notations.JSON),
    "<tool_call>",
    "<tool_call>\n<function=",
    ">\n",
    ParameterTags("<parameter={key}>\n", "\n</parameter>", "\n"),
    "</function>\n</tool_call>",
)
_GLM = ToolCallFormat(
    "<arg_key>",
    (notations.GLM, notations.JSON),
    "<tool_call>",
    "<tool_call>",
    "",
    ParameterTags("<arg_key>{key}</arg_key><arg_value>", "</arg_value>", ""),
    "</tool_call>",
    between_calls="",
)
_GLM_IN_LINES = _GLM._replace(
    marker="</arg_key>\n<arg_value>",
    after_name="\n",
    arguments=ParameterTags("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>", "\n"),
    between_calls="\n",
)
_GEMMA = ToolCallFormat(
    "<|tool_call>",
    (notations.GEMMA,),
    "<|tool_call>",
    "<|tool_call>call:",
    "",
    "gemma",
    "<tool_call|>",
    between_calls="",
)
_DEEPSEEK = ToolCallFormat(
    "<｜tool▁sep｜>",
    (notations.DEEPSEEK,),
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "json",
    "<｜tool▁call▁end｜>",
    between_calls="",
    last="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_R1 = _DEEPSEEK._replace(
    marker="function<｜tool▁sep｜>",
    start=_DEEPSEEK.start + "function<｜tool▁sep｜>",
    after_name="\n```json\n",
    end="\n```<｜tool▁call▁end｜>",
    between_calls="\n",
)
_DSML = ToolCallFormat(
    DSML,
    (notations.DEEPSEEK_DSML,),
    f"<{DSML}function_calls>",
    f'<{DSML}function_calls>\n<{DSML}invoke name="',
    '">\n',
    ParameterTags(
        f'<{DSML}parameter name="{{key}}" string="{{is_string}}">', f"</{DSML}parameter>", "\n"
    ),
    f"</{DSML}invoke>",
    between_calls="",
    last=f"\n</{DSML}function_calls>",
)
TOOL_CALL_FORMATS = (_QWEN, _GLM_IN_LINES, _GLM, _GEMMA, _DEEPSEEK_R1, _DEEPSEEK, _DSML, JSON_CALLS)


def tool_format_of(rendered_call: str) -> ToolCallFormat | None:
    return next((each for each in TOOL_CALL_FORMATS if each.marker in rendered_call), None)
