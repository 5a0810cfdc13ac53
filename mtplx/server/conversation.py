"""A conversation from any protocol, put into the form that real chat templates accept."""

import json
import logging
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mtplx.engine.grammar import translate
from mtplx.models.tokenizer import Tokenizer
from mtplx.replies.tool_formats import JSON_CALLS, ToolCallFormat, tool_format_of
from mtplx.types import Grammar, Message, OptionError

log = logging.getLogger(__name__)

# Claude Code changes this line with every request, which would defeat the prefix cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE | re.IGNORECASE)
# DeepSeek's templates join a call's arguments to text, or parse them.
TAKES_TEXT_ARGUMENTS = re.compile(r"\['arguments'\] \+|loads\(tool_call")


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(kw_only=True)
class Conversation:
    """Messages have text for content, and tool calls made by `tool_call`."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    must_call: list[str] = field(default_factory=list)  # the reply calls one of these
    may_call: bool = True
    effort: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template


class Rendered(NamedTuple):
    text: str
    forced: str  # the end of the text, where it already begins a call
    grammar: Grammar | None


def text_of(content: Any) -> str:
    """Content as a string or as parts of any of the protocols."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(filter(None, map(_part, content if isinstance(content, list) else [content])))


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else json.dumps(part)
    source = part["source"] if isinstance(part.get("source"), dict) else {}
    plain = source.get("data") if source.get("type") == "text" else None
    for text in (part.get("text"), part.get("refusal"), plain):
        if isinstance(text, str):
            return text
    kind = str(part.get("type"))
    if "text" in kind:
        raise OptionError("A text part needs a string in `text`.")
    what = next((word for word in ("image", "audio", "video") if word in kind), "file")
    log.warning("Warning: a request's %s was left out, since the model reads only text.", what)
    return f"[The {what} attached here was left out: you cannot see it, as you read only text.]"


def tool_call(call_id: str, name: str, given: Any) -> dict[str, Any]:
    """Templates take arguments as a mapping, though most protocols send them as JSON text."""
    try:
        parsed = json.loads(given or "{}") if isinstance(given, str) else given or {}
    except (ValueError, RecursionError):
        parsed = None
    arguments = parsed if isinstance(parsed, dict) else {"arguments": given}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _arrange(messages: list[Message], preamble: str) -> list[Message]:
    """One system message at most, and that first."""
    leading = next(
        (i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")),
        len(messages),
    )
    parts = [BILLING_LINE.sub("", message["content"]).strip() for message in messages[:leading]]
    system = "\n\n".join(filter(None, [*parts, preamble]))
    rest = [
        {"role": "user", "content": m["content"]} if m["role"] in ("system", "developer") else m
        for m in messages[leading:]
    ]
    if not any(message["role"] == "user" for message in rest):
        rest.insert(0, {"role": "user", "content": ""})
    return [{"role": "system", "content": system}, *rest] if system else rest


def _instructions(tools: list[Tool], tool_format: ToolCallFormat) -> str:
    """For a template that does not describe tools itself."""
    listed = "\n".join(json.dumps(tool._asdict(), ensure_ascii=False) for tool in tools)
    ending = " {...}}\n</tool_call>" if tool_format is JSON_CALLS else "{...}"
    form = f"{tool_format.opener}{tool_format.before_name}NAME{tool_format.after_name}{ending}"
    return f"You have these tools:\n{listed}\n\nTo use one, give its arguments as JSON:\n{form}"


def _as_text(message: Message) -> Message:
    """For a template that knows nothing of calls and their results."""
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    calls = [
        json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
    ]
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _with_text_arguments(message: Message) -> Message:
    calls = [
        {
            **call,
            "function": {
                **call["function"],
                "arguments": json.dumps(call["function"]["arguments"]),
            },
        }
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def _call_grammar(tools: list[Tool]) -> Grammar:
    """Arguments keep to their schema where llguidance supports it, and are an object otherwise."""

    def call(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
        properties = {
            "name": {"const": name},
            "arguments": {"additionalProperties": False, **parameters, "type": "object"},
        }
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    grammar = Grammar(
        "json_schema", json.dumps({"anyOf": [call(t.name, t.parameters) for t in tools]})
    )
    try:
        translate(grammar)
    except OptionError:
        loose = [call(tool.name, {"additionalProperties": True}) for tool in tools]
        return Grammar("json_schema", json.dumps({"anyOf": loose}))
    return grammar


def _force_call(
    conversation: Conversation, tool_format: ToolCallFormat
) -> tuple[str, Grammar | None]:
    if not conversation.must_call:
        return "", None
    chosen = [tool for tool in conversation.tools if tool.name in conversation.must_call]
    if not chosen:
        raise OptionError("tool_choice asks for a tool that is not among the tools.")
    if tool_format is JSON_CALLS:
        return tool_format.opener + "\n", _call_grammar(chosen)
    name = chosen[0].name + tool_format.after_name if len(chosen) == 1 else ""
    return tool_format.opener + tool_format.before_name + name, None


def render(conversation: Conversation, tokenizer: Tokenizer) -> Rendered:
    if not conversation.messages:
        raise OptionError("The conversation has no messages.")
    native = tool_format_of(tokenizer.template)
    tool_format, tools = native or JSON_CALLS, conversation.tools
    described = native and re.search(r"\btools\b", tokenizer.template)
    messages = _arrange(
        conversation.messages, _instructions(tools, tool_format) if tools and not described else ""
    )
    forced, grammar = _force_call(conversation, tool_format)
    begun = ""
    if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        begun = messages.pop()["content"]  # the reply goes on from here
    variables: dict[str, Any] = {"effort": "none" if forced or begun else conversation.effort}
    if tools and described:
        variables["tools"] = [{"type": "function", "function": tool._asdict()} for tool in tools]
    if not native:
        messages = list(map(_as_text, messages))
    elif TAKES_TEXT_ARGUMENTS.search(tokenizer.template):
        messages = list(map(_with_text_arguments, messages))
    text = tokenizer.render(messages, conversation.variables, **variables)
    return Rendered(text + begun + forced, forced, grammar)
