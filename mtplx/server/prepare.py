"""Turn a parsed request into a job: render its prompt, tokenize it, and choose its grammar."""

from mtplx.engine.job import Job
from mtplx.model import Model
from mtplx.replies import ReplyParser
from mtplx.replies.tool_formats import JSON_CALLS, tool_format_of
from mtplx.server.conversation import Conversation, Rendered, render
from mtplx.server.protocol import SPECULATIVE_KEYS, ProtocolHandler
from mtplx.settings.sources import from_request
from mtplx.types import ContextError

_REQUEST_FIELDS = {setting: f"speculative.{key}" for key, setting in SPECULATIVE_KEYS.items()}


def _request_field(setting: str) -> str:
    """What a request calls a setting, for error messages."""
    return _REQUEST_FIELDS.get(setting, setting)


def _encode(model: Model, handler: ProtocolHandler) -> tuple[list[int], Rendered]:
    prompt, window, tokenizer = handler.prompt, model.context_window, model.tokenizer
    if isinstance(prompt, Conversation):
        rendered = render(prompt, tokenizer)
        return tokenizer.encode(rendered.text, False, window), rendered
    tokens = tokenizer.encode(prompt, True, window) if isinstance(prompt, str) else prompt
    return tokens, Rendered("", "", None)


def count_tokens(model: Model, handler: ProtocolHandler) -> int:
    """The number of tokens in the prompt. It is an estimate if the prompt is far too long."""
    try:
        return len(_encode(model, handler)[0])
    except ContextError as error:
        return error.tokens


def prepare(model: Model, handler: ProtocolHandler) -> Job:
    """Check a request and make its job. This is slow, so call it outside the event loop."""
    given = from_request(handler.overrides, _request_field)
    tokens, rendered = _encode(model, handler)
    handler.prompt_tokens = len(tokens)
    if rendered.forced:
        forced = {"grammar": None, "json_schema": rendered.grammar}
        given = from_request(handler.overrides | forced, _request_field)
    job = model.new_job(tokens, model.options_for(given))
    if isinstance(chat := handler.prompt, Conversation):
        schemas = {tool.name: tool.parameters for tool in chat.tools if chat.may_call}
        tool_format = tool_format_of(model.tokenizer.template) or JSON_CALLS
        handler.parser = ReplyParser(tool_format.notations, schemas)
        handler.forced = rendered.forced
    return job
