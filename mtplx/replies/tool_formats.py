"""The tool call formats that we know, and how a chat template is recognised to use one."""

from typing import NamedTuple

from mtplx.replies import notations
from mtplx.replies.notations import DSML, Notation


class ToolCallFormat(NamedTuple):
    template_marker: str  # a string by which its chat templates are recognised
    opener: str
    notations: tuple[Notation, ...]  # its own, then those that its models drift into
    # To force a call, the prompt ends with the opener, `before_name`, the name and `after_name`.
    before_name: str
    after_name: str


JSON_CALLS = ToolCallFormat(
    "<tool_call>", "<tool_call>", (notations.JSON,), '\n{"name": "', '", "arguments":'
)
TOOL_CALL_FORMATS = (
    ToolCallFormat(
        "<function=", "<tool_call>", (notations.QWEN, notations.JSON), "\n<function=", ">\n"
    ),
    ToolCallFormat("<arg_key>", "<tool_call>", (notations.GLM, notations.JSON), "", ""),
    ToolCallFormat("<|tool_call>", "<|tool_call>", (notations.GEMMA,), "call:", "{"),
    ToolCallFormat(
        "<｜tool▁sep｜>",
        "<｜tool▁calls▁begin｜>",
        (notations.DEEPSEEK,),
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
    ),
    ToolCallFormat(
        DSML,
        f"<{DSML}function_calls>",
        (notations.DEEPSEEK_DSML,),
        f'\n<{DSML}invoke name="',
        '">\n',
    ),
    JSON_CALLS,
)


def tool_format_of(template: str) -> ToolCallFormat | None:
    """The tool call format that a chat template uses, if it has one that we know."""
    return next((each for each in TOOL_CALL_FORMATS if each.template_marker in template), None)
