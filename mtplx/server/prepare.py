"""Turn a parsed request into a job: render its prompt, tokenize it, and choose its grammar."""

import json
from dataclasses import replace
from typing import Any, Literal

from mtplx.chat.conversation import Conversation, Tool
from mtplx.chat.format import ChatFormat
from mtplx.chat.infill import Infill, InfillFormat
from mtplx.chat.prompt import Prompt, render
from mtplx.engine.grammar.validation import compile_budget
from mtplx.engine.job import Job
from mtplx.model import Model
from mtplx.replies import ReplyParser
from mtplx.replies.grammar import reply_grammar
from mtplx.server.protocol import SPECULATIVE_KEYS, ProtocolHandler
from mtplx.settings.schema import GenerationSettings
from mtplx.settings.sources import from_request
from mtplx.types import ContextError, Grammar, OptionError, Options

MAX_REPLY_SHARE = 0.25  # of the context window, for which an infill's context files are dropped
_REQUEST_FIELDS = {setting: f"speculative.{key}" for key, setting in SPECULATIVE_KEYS.items()}


def _request_field(setting: str) -> str:
    """What a request calls a setting, for error messages."""
    return _REQUEST_FIELDS.get(setting, setting)


def _infill_format(model: Model) -> InfillFormat:
    if not model.chat_format.infill:
        raise OptionError(
            f"{model.name} has no tokens for fill-in-the-middle, so it cannot take a suffix. "
            "Use a model that has them, such as Qwen."
        )
    return model.chat_format.infill


def _encode(
    model: Model, handler: ProtocolHandler, max_tokens: int | None = None
) -> tuple[list[int], Prompt | None]:
    prompt, window, tokenizer = handler.prompt, model.context_window, model.tokenizer
    if isinstance(prompt, Conversation):
        rendered = render(prompt, model.chat_format)
        return tokenizer.encode(rendered.text, False, window), rendered
    if isinstance(prompt, Infill):
        reply_tokens = min(max_tokens or window, int(window * MAX_REPLY_SHARE))
        tokens, handler.dropped_files = _infill_format(model).encode(prompt, window, reply_tokens)
        return tokens, None
    return (tokenizer.encode(prompt, True, window) if isinstance(prompt, str) else prompt), None


def count_tokens(model: Model, handler: ProtocolHandler) -> int:
    """The number of tokens in the prompt. It is an estimate if the prompt is far too long."""
    try:
        return len(_encode(model, handler)[0])
    except ContextError as error:
        return error.tokens


def prepare(model: Model, handler: ProtocolHandler) -> Job:
    """Check a request and make its job. This is slow, so call it outside the event loop."""
    given = from_request(handler.overrides, _request_field)
    tokens, rendered = _encode(model, handler, given.max_tokens)
    handler.prompt_tokens, handler.context_window = len(tokens), model.context_window
    if len(tokens) >= model.context_window:  # before any grammar is compiled for it
        raise ContextError(len(tokens), model.context_window)
    with compile_budget():
        options = _options(model, handler, given, rendered)
    return model.new_job(tokens, options)


def _options(
    model: Model, handler: ProtocolHandler, given: GenerationSettings, rendered: Prompt | None
) -> Options:
    """The request's options with the reply's grammar. It also gives `handler` its parser."""
    options, chat = model.options_for(given), handler.prompt
    if isinstance(chat, Infill):
        ends = _infill_format(model).end_tokens
        return replace(
            options, end_tokens=ends, line_limits=chat.line_limits, reasoning_phase="closed"
        )
    if not (rendered and isinstance(chat, Conversation)):
        return options
    tool_format, tools = model.chat_format.tool_format, _callable_tools(chat)
    grammar = _grammar(model.chat_format, chat, tools, rendered, options.grammar)
    # Under a grammar, a call in another notation would be one that the grammar had not checked.
    notations = tool_format.notations[:1] if grammar else tool_format.notations
    handler.parser = ReplyParser(notations, {tool.name: tool.parameters for tool in tools})
    # A client's own grammar describes the whole reply, so the model cannot add reasoning to it.
    is_clients_grammar = (
        grammar is not None and grammar is options.grammar and grammar.kind != "json_schema"
    )
    if grammar is not options.grammar:  # resolved again, since a grammar is also a drafter
        overrides = handler.overrides | {"grammar": grammar, "json_schema": None}
        options = model.options_for(from_request(overrides, _request_field))
    return replace(
        options,
        reasoning_phase=rendered.reasoning_phase,
        may_reason_before_grammar=rendered.invites_reasoning and not is_clients_grammar,
    )


def _callable_tools(chat: Conversation) -> list[Tool]:
    if chat.allowed_tools is None:
        return chat.tools
    allowed = set(chat.allowed_tools)
    if not allowed <= {tool.name for tool in chat.tools}:
        raise OptionError("tool_choice asks for a tool that is not among the tools.")
    return [tool for tool in chat.tools if tool.name in allowed]


def _grammar(
    chat_format: ChatFormat,
    chat: Conversation,
    tools: list[Tool],
    prompt: Prompt,
    answer: Grammar | None,
) -> Grammar | None:
    """The grammar of the whole reply, if the request restricts it.

    `tools` are those that may be called, and `answer` is the client's own grammar or schema.
    """
    may_start_with_space = prompt.reasoning_phase == "open" or (
        prompt.reasoning_phase == "optional" and chat_format.has_newline_before_reasoning
    )
    is_restricted = len(tools) < len(chat.tools) or any(tool.is_strict for tool in tools)
    otherwise: dict[str, Any] | Literal["text"] | None
    if chat.must_call:
        otherwise = None
    elif answer and answer.kind == "json_schema" and (tools or may_start_with_space):
        otherwise = json.loads(answer.text)
    elif not answer and (is_restricted or (tools and not chat.is_parallel)):
        otherwise = "text"
    else:
        return answer
    schemas = {
        tool.name: tool.parameters if tool.is_strict or otherwise != "text" else None
        for tool in tools
    }
    return reply_grammar(
        chat_format.tool_format,
        schemas,
        otherwise,
        is_parallel=chat.is_parallel,
        may_start_with_space=may_start_with_space,
    )
