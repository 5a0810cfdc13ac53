"""Render a conversation from any protocol with the model's chat template."""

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
# DeepSeek's templates expect a call's arguments as JSON text, which they concatenate or parse.
TAKES_TEXT_ARGUMENTS = re.compile(r"\['arguments'\] \+|loads\(tool_call")


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(kw_only=True)
class Conversation:
    """A chat request in a form that is common to all protocols.

    Each message's content is a string, and its tool calls are made by `tool_call`.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    must_call: list[str] = field(default_factory=list)  # if any, the reply must call one of these
    may_call: bool = True
    effort: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # chat_template_kwargs


class Rendered(NamedTuple):
    text: str
    forced: str  # the start of a forced tool call, with which `text` ends
    grammar: Grammar | None


def text_of(content: Any) -> str:
    """The text of a message's content: a string, or a list of any protocol's content parts."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(
        filter(None, map(_text_of_part, content if isinstance(content, list) else [content]))
    )


def _text_of_part(part: Any) -> str:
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
    """A tool call as templates take it, with its arguments as a mapping and not as JSON text."""
    try:
        parsed = json.loads(given or "{}") if isinstance(given, str) else given or {}
    except (ValueError, RecursionError):
        parsed = None
    arguments = parsed if isinstance(parsed, dict) else {"arguments": given}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _merge_system_messages(messages: list[Message], preamble: str) -> list[Message]:
    """Rearrange messages as strict templates require.

    The leading system messages and `preamble` become one system message, and later ones become user
    messages. If there is no user message, an empty one is added.
    """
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


def _tool_instructions(tools: list[Tool], tool_format: ToolCallFormat) -> str:
    """A description of the tools for the system prompt, for a template that does not list them."""
    listed = "\n".join(json.dumps(tool._asdict(), ensure_ascii=False) for tool in tools)
    ending = " {...}}\n</tool_call>" if tool_format is JSON_CALLS else "{...}"
    form = f"{tool_format.opener}{tool_format.before_name}NAME{tool_format.after_name}{ending}"
    return f"You have these tools:\n{listed}\n\nTo use one, give its arguments as JSON:\n{form}"


def _tools_as_text(message: Message) -> Message:
    """Write tool calls and results as plain text, for a template that does not support them."""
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
    """The message with each tool call's arguments as JSON text."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls} if calls else message


def _call_grammar(tools: list[Tool]) -> Grammar:
    """A grammar for a JSON call to one of `tools`.

    The arguments follow the tool's schema if llguidance supports it, and may be any object
    otherwise.
    """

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
    """The text that starts a required tool call, and a grammar for the rest if it is JSON."""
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
    """The prompt for a conversation, up to the point where the model continues."""
    if not conversation.messages:
        raise OptionError("The conversation has no messages.")
    native_format = tool_format_of(tokenizer.template)
    tool_format, tools = native_format or JSON_CALLS, conversation.tools
    template_lists_tools = native_format and re.search(r"\btools\b", tokenizer.template)
    preamble = ""
    if tools and not template_lists_tools:
        preamble = _tool_instructions(tools, tool_format)
    messages = _merge_system_messages(conversation.messages, preamble)
    forced, grammar = _force_call(conversation, tool_format)
    reply_prefix = ""
    if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        reply_prefix = messages.pop()["content"]  # the model continues this message
    variables: dict[str, Any] = {
        "effort": "none" if forced or reply_prefix else conversation.effort
    }
    if tools and template_lists_tools:
        variables["tools"] = [{"type": "function", "function": tool._asdict()} for tool in tools]
    if not native_format:
        messages = list(map(_tools_as_text, messages))
    elif TAKES_TEXT_ARGUMENTS.search(tokenizer.template):
        messages = list(map(_with_text_arguments, messages))
    text = tokenizer.render(messages, conversation.variables, **variables)
    return Rendered(text + reply_prefix + forced, forced, grammar)
