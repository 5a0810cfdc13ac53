"""Turn a parsed request into jobs: render its prompt, tokenize it, and choose its grammar."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from mtplx.chat.conversation import Conversation, Tool
from mtplx.chat.format import ChatFormat
from mtplx.chat.infill import Infill, InfillFormat
from mtplx.chat.prompt import Prompt, render
from mtplx.engine.grammar.translation import translate
from mtplx.engine.grammar.validation import compile_budget
from mtplx.engine.job import Job
from mtplx.kernels.sampling import noise_key
from mtplx.model import Model
from mtplx.replies import ReplyParser
from mtplx.replies.grammar import reply_grammar
from mtplx.server.protocol import SPECULATIVE_KEYS, ProtocolHandler
from mtplx.settings.resolve import with_grammar
from mtplx.settings.sources import from_request
from mtplx.types import ContextError, Grammar, OptionError, Options

MAX_REPLY_SHARE = 0.25  # of the context window, for which an infill's context files are dropped
_REQUEST_FIELDS = {setting: f"speculative.{key}" for key, setting in SPECULATIVE_KEYS.items()}


class Choice(NamedTuple):
    """One of a request's replies."""

    handler: ProtocolHandler
    job: Job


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


def prepare(model: Model, handler: ProtocolHandler) -> list[list[Choice]]:
    """Check a request, and make a job for each choice of each of its prompts. This is slow, so
    call it outside the event loop."""
    given = from_request(handler.overrides, _request_field)
    groups = handler.choices()
    # A prompt that is too long is refused before any grammar is compiled for it.
    prompts = [_fitting_prompt(model, group[0], given.max_tokens) for group in groups]
    with compile_budget():
        options, prompt, (_, rendered) = model.options_for(given), handler.prompt, prompts[0]
        if isinstance(prompt, Infill):
            options = _infill_options(model, prompt, options)
        elif isinstance(prompt, Conversation) and rendered:
            options = _chat_options(model.chat_format, prompt, rendered, options)
            for each in groups[0]:
                each.parser = _parser(model.chat_format, prompt, options)
    return [
        _choices(model, group, tokens, options)
        for group, (tokens, _) in zip(groups, prompts, strict=True)
    ]


def _fitting_prompt(
    model: Model, handler: ProtocolHandler, max_tokens: int | None
) -> tuple[list[int], Prompt | None]:
    tokens, rendered = _encode(model, handler, max_tokens)
    handler.prompt_tokens, handler.context_window = len(tokens), model.context_window
    if len(tokens) >= model.context_window:
        raise ContextError(len(tokens), model.context_window)
    return tokens, rendered


def _choices(
    model: Model, handlers: Sequence[ProtocolHandler], tokens: list[int], options: Options
) -> list[Choice]:
    options = replace(options, shares_prompt=len(handlers) > 1)
    return [
        Choice(handler, model.new_job(tokens, _with_own_seed(options, number)))
        for number, handler in enumerate(handlers)
    ]


def _with_own_seed(options: Options, number: int) -> Options:
    """A prompt's first choice keeps the request's seed. The others hash it, so that requests with
    consecutive seeds share no choice."""
    seed = options.sampling.seed
    if seed is None or number == 0:
        return options
    return replace(options, sampling=replace(options.sampling, seed=noise_key(seed, -number)))


def _infill_options(model: Model, infill: Infill, options: Options) -> Options:
    return replace(
        options,
        end_tokens=_infill_format(model).end_tokens,
        line_limits=infill.line_limits,
        reasoning_phase="closed",
    )


def _chat_options(
    chat_format: ChatFormat, chat: Conversation, rendered: Prompt, options: Options
) -> Options:
    """The options with the grammar of the whole reply, and the state of its reasoning."""
    grammar = _grammar(chat_format, chat, _callable_tools(chat), rendered, options.grammar)
    # A client's own grammar describes the whole reply, so the model cannot add reasoning to it.
    is_clients_grammar = (
        grammar is not None and grammar is options.grammar and grammar.kind != "json_schema"
    )
    if grammar and grammar is not options.grammar:
        translate(grammar)  # raises if it is not valid
        options = with_grammar(options, grammar)
    return replace(
        options,
        reasoning_phase=rendered.reasoning_phase,
        may_reason_before_grammar=rendered.invites_reasoning and not is_clients_grammar,
    )


def _parser(chat_format: ChatFormat, chat: Conversation, options: Options) -> ReplyParser:
    notations = chat_format.tool_format.notations
    if options.grammar:  # a call in another notation would be one that it had not checked
        notations = notations[:1]
    return ReplyParser(notations, {tool.name: tool.parameters for tool in _callable_tools(chat)})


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
