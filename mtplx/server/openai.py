"""OpenAI's chat completions and completions APIs."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import pydantic

from mtplx.chat.conversation import (
    Conversation,
    Tool,
    custom_input,
    custom_tool,
    text_of,
    tool_call,
)
from mtplx.chat.infill import Infill
from mtplx.replies.cursor import Event
from mtplx.server.protocol import (
    Block,
    Entries,
    Failure,
    Json,
    ProtocolHandler,
    new_id,
    schema_grammar,
    sse_event,
    timings,
    validated,
)
from mtplx.stats import Logprob, Piece, Result
from mtplx.types import Grammar, Message, OptionError

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}
ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_body(failure: Failure) -> Json:
    message, code = failure.message, failure.code or ERROR_CODES.get(failure.status)
    if failure.overflow:  # clients match these words, and then compact their history
        code = "context_length_exceeded"
        message = (
            "This model's maximum context length is {1} tokens. However, your messages resulted in "
            "{0} tokens, so the input exceeds the context window. "
            "Please reduce the length of the messages."
        ).format(*failure.overflow)
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": failure.param, "code": code}}


def format_grammar(kind: str, schema: Any) -> Grammar | None:
    """The grammar for a response format of text, json_object or json_schema."""
    if kind == "text":
        return None
    if kind == "json_schema" and schema is None:
        raise OptionError("The response format json_schema needs a schema.")
    return schema_grammar({"type": "object"} if schema is None else schema)


def choose_tools(conversation: Conversation, choice: str | Json | None) -> None:
    """Apply a `tool_choice` from the chat completions API or the Responses API."""
    if isinstance(choice, dict):
        detail = _detail(choice)
        if choice.get("type") == "allowed_tools":
            entries = validated(AllowedTools, detail, "tool_choice").tools
            names = [_detail(entry).get("name") for entry in entries]
            conversation.allowed_tools = [str(name) for name in names if name]
        elif "name" in detail:
            conversation.allowed_tools = [str(detail["name"])]
            conversation.is_parallel = False
        choice = "required" if "name" in detail else str(detail.get("mode", "auto"))
    if choice not in (None, "auto", "none", "required"):
        raise OptionError("tool_choice must be auto, none, required or a named tool.")
    if choice == "required" and (not conversation.tools or conversation.allowed_tools == []):
        raise OptionError("tool_choice is required, but there are no tools.")
    if choice == "none":
        conversation.allowed_tools = []
    conversation.must_call = choice == "required"


def _detail(entry: Json) -> Json:
    """Chat completions nest an entry's fields under its type, and the Responses API does not."""
    nested = entry.get(str(entry.get("type")))
    return nested if isinstance(nested, dict) else entry


class AllowedTools(pydantic.BaseModel):
    tools: Entries[Json]


class CustomTool(pydantic.BaseModel):
    name: str
    description: str | None = None
    format: Json | None = None
    input: str = ""  # of a call

    def tool(self) -> Tool:
        grammar = _detail(self.format or {}).get("definition")
        return custom_tool(self.name, self.description or "", grammar)


class Function(pydantic.BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: str | Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(self.name, self.description or "", parameters, bool(self.strict))


class FunctionEntry(pydantic.BaseModel):
    """An entry of `tools` or of a message's `tool_calls`."""

    id: str | None = None
    function: Function | None = None
    custom: CustomTool | None = None

    def call(self) -> Json:
        if self.custom:
            return tool_call(self.id or "", self.custom.name, {"input": self.custom.input})
        if not self.function:
            raise OptionError("A tool call needs `function` or `custom`.")
        return tool_call(self.id or "", self.function.name, self.function.arguments)


class ChatMessage(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Any] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Entries[FunctionEntry] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        message: Message = {
            "role": self.role.replace("function", "tool"),
            "content": text_of(self.content),
        }
        if reasoning := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = reasoning
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = [entry.call() for entry in self.tool_calls]
        return message


class ResponseFormat(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None
    bare_schema: Json | None = pydantic.Field(None, alias="schema")


class CompletionBody(pydantic.BaseModel):
    n: Literal[1] | None = None
    stream_options: Json | None = None
    response_format: ResponseFormat | None = None
    return_drafts: bool | None = None


class ChatBody(pydantic.BaseModel):
    messages: Entries[ChatMessage] = pydantic.Field(min_length=1)
    tools: Entries[FunctionEntry] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    logprobs: bool | None = None


class Completions(ProtocolHandler):
    """/v1/completions, and the base of the chat completions handler."""

    prefix, chunk_kind, whole_kind = "cmpl-", "text_completion", "text_completion"
    error = staticmethod(error_body)

    def read(self, body: Json) -> None:
        self.id, self.shared = new_id(self.prefix), validated(CompletionBody, body)
        self.set_max_tokens(body.get("max_completion_tokens"), body.get("max_tokens"))
        if wanted := self.shared.response_format:
            schema = (wanted.json_schema or {}).get("schema", wanted.bare_schema)
            self.overrides["json_schema"] = (
                format_grammar(wanted.type, schema) or self.overrides["json_schema"]
            )
        self.read_prompt(body)

    def read_prompt(self, body: Json) -> None:
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        is_tokens = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if prompt is None or not (isinstance(prompt, str) or is_tokens):
            raise OptionError("prompt must be one string or one list of token ids.")
        if body.get("echo"):
            raise OptionError("echo is not supported.")
        self.prompt, self.overrides["logprobs"] = prompt, body.get("logprobs")
        if suffix := body.get("suffix"):
            if not (isinstance(prompt, str) and isinstance(suffix, str)):
                raise OptionError("With a suffix, both prompt and suffix must be strings.")
            self.prompt = Infill(prompt, suffix)

    def envelope(self, choice: Json | None, whole: bool = False) -> Json:
        """A stream chunk, or the `whole` response, that holds `choice`."""
        choices = []
        if choice is not None:
            choices.append({"index": 0, "logprobs": None, "finish_reason": None, **choice})
        kind = self.whole_kind if whole else self.chunk_kind
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def empty_choice(self) -> Json:
        """The content of a chunk that adds no text."""
        return {"text": ""}

    def opening(self) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        return sse_event(self.envelope(self.empty_choice()))

    def encode_events(self, events: list[Event], piece: Piece) -> Iterable[str]:
        yield from super().encode_events(events, piece)
        if piece.logprobs:
            yield sse_event(
                self.envelope({**self.empty_choice(), "logprobs": self.logprobs(piece.logprobs)})
            )
        if self.shared.return_drafts and piece.tokens:
            cut = piece.drafted_length
            drafts = {
                "drafted": piece.text[:cut],
                "verified": piece.text[cut:],
                "tokens": len(piece.tokens),
            }
            yield sse_event({**self.envelope(self.empty_choice()), "drafts": drafts})

    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        yield sse_event(self.envelope({"text": text}))

    def token_text(self, token: int) -> str:
        return self.tokenizer.decode([token])

    def logprobs(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self.token_text(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {self.token_text(token): value for token, value in e.top} for e in entries
            ],
        }

    def finish_reason(self, result: Result) -> str:
        if self.calls and result.finish_reason == "stop":
            return "tool_calls"
        return result.finish_reason

    def usage_fields(self, result: Result) -> Json:
        stats = result.stats
        usage = {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.generated_tokens,
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        }
        return {"usage": usage, "timings": timings(stats)}

    def closing(self, result: Result) -> Iterable[str]:
        last = self.envelope({**self.empty_choice(), "finish_reason": self.finish_reason(result)})
        if (self.shared.stream_options or {}).get("include_usage"):
            yield sse_event(last)
            yield sse_event(self.envelope(None) | self.usage_fields(result))
        else:
            yield sse_event(last | {"timings": timings(result.stats)})
        yield "data: [DONE]\n\n"

    def full_choice(self) -> Json:
        """The content of a reply that is not streamed."""
        return {"text": self.text_of_kind("text")}

    def whole(self, result: Result) -> Json:
        logprobs = self.logprobs(result.logprobs) if result.logprobs else None
        choice = {
            **self.full_choice(),
            "logprobs": logprobs,
            "finish_reason": self.finish_reason(result),
        }
        return self.envelope(choice, whole=True) | self.usage_fields(result)

    def streamed_error(self, failure: Failure) -> Iterable[str]:
        return sse_event(error_body(failure)), "data: [DONE]\n\n"


class ChatCompletions(Completions):
    """/v1/chat/completions."""

    prefix, chunk_kind, whole_kind = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def read_prompt(self, body: Json) -> None:
        chat = validated(ChatBody, body)
        declared = [entry.function or entry.custom for entry in chat.tools or ()]
        self._custom_names = {each.name for each in declared if isinstance(each, CustomTool)}
        self.prompt = Conversation(
            messages=[message.message() for message in chat.messages],
            tools=[each.tool() for each in declared if each],
            is_parallel=chat.parallel_tool_calls is not False,
            effort=chat.reasoning_effort,
        )
        choose_tools(self.prompt, chat.tool_choice)
        self.overrides["logprobs"] = (body.get("top_logprobs") or 0) if chat.logprobs else None

    def empty_choice(self) -> Json:
        return {"delta": {}}

    def delta(self, **fields: Any) -> str:
        return sse_event(self.envelope({"delta": fields}))

    def opening(self) -> Iterable[str]:
        yield self.delta(role="assistant", content="")

    def call(self, block: Block) -> Json:
        if block.name in self._custom_names:
            custom = {"name": block.name, "input": custom_input(block.text)}
            return {"id": f"call_{block.id}", "type": "custom", "custom": custom}
        function = {"name": block.name, "arguments": block.text}
        return {"id": f"call_{block.id}", "type": "function", "function": function}

    def open_block(self, block: Block) -> Iterable[str]:
        if block.kind == "call":
            yield self.delta(tool_calls=[{"index": len(self.calls) - 1, **self.call(block)}])

    def close_block(self, block: Block) -> Iterable[str]:
        if block.name in self._custom_names:
            custom = {"input": custom_input(block.text)}
            yield self.delta(tool_calls=[{"index": len(self.calls) - 1, "custom": custom}])

    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        if block.name in self._custom_names:
            return
        if block.kind == "call":
            yield self.delta(
                tool_calls=[{"index": len(self.calls) - 1, "function": {"arguments": text}}]
            )
        else:
            yield self.delta(**{"content" if block.kind == "text" else "reasoning_content": text})

    def logprobs(self, entries: Sequence[Logprob]) -> Json:
        def scored(token: int, logprob: float) -> Json:
            text = self.token_text(token)
            return {
                "token": text,
                "logprob": logprob,
                "bytes": list(self.tokenizer.token_bytes(token)),
            }

        content = [
            {
                **scored(entry.token, entry.logprob),
                "top_logprobs": [scored(*other) for other in entry.top],
            }
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def full_choice(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text_of_kind("text"), "refusal": None}
        if reasoning := self.text_of_kind("reasoning"):
            message["reasoning_content"] = reasoning
        if self.calls:
            message |= {
                "content": message["content"] or None,
                "tool_calls": list(map(self.call, self.calls)),
            }
        return {"message": message}
