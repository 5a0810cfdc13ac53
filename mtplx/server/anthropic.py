"""Anthropic's Messages API."""

import json
from collections.abc import Iterable
from typing import Any, Literal

import pydantic

from mtplx.chat.content import MarkImage, text_of
from mtplx.chat.conversation import Conversation, Tool, tool_call
from mtplx.server.protocol import (
    Block,
    Entries,
    Failure,
    Json,
    ProtocolHandler,
    new_id,
    schema_grammar,
    sse_event,
    validated,
)
from mtplx.stats import Piece, Result
from mtplx.types import Message, OptionError

ERROR_TYPES = {
    401: "authentication_error", 403: "permission_error", 404: "not_found_error",
    413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "api_error",
}  # fmt: skip
# Thinking budgets below these sizes; larger ones mean high effort.
EFFORTS = ((4096, "low"), (32768, "medium"))
SIGNATURE = "unsigned"  # clients drop a thinking block that has none


def _client_tool(name: str, description: str, required: list[str], **types: str) -> Tool:
    properties = {key: {"type": kind} for key, kind in types.items()}
    return Tool(
        name, description, {"type": "object", "properties": properties, "required": required}
    )


# Tools that clients declare by type alone, and run themselves.
CLIENT_TOOLS = {
    "bash": _client_tool(
        "bash",
        "Runs a command in a shell that keeps its state.",
        [],
        command="string",
        restart="boolean",
    ),
    "text_editor": _client_tool(
        "str_replace_based_edit_tool",
        "Views and edits files. `command` is view, create, str_replace or insert.",
        ["command", "path"],
        command="string",
        path="string",
        file_text="string",
        old_str="string",
        new_str="string",
        insert_line="integer",
        insert_text="string",
        view_range="array",
    ),
}


class ContentBlock(pydantic.BaseModel, extra="allow"):
    type: str
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Any = None


class InputMessage(pydantic.BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Entries[ContentBlock]


class ToolEntry(pydantic.BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool | None:
        """None for a hosted tool, which the client would not run."""
        if self.input_schema is not None:
            return Tool(self.name, self.description or "", self.input_schema, bool(self.strict))
        if known := CLIENT_TOOLS.get((self.type or "").rpartition("_")[0]):
            return known._replace(name=self.name or known.name)
        return None


class ToolChoice(pydantic.BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    disable_parallel_tool_use: bool | None = None
    name: str = ""


class ThinkingConfig(pydantic.BaseModel):
    type: str
    budget_tokens: int | None = None


class OutputConfig(pydantic.BaseModel):
    effort: str | None = None
    format: Json | None = None


class Body(pydantic.BaseModel):
    messages: Entries[InputMessage] = pydantic.Field(min_length=1)
    system: str | list[Any] | None = None
    tools: Entries[ToolEntry] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None


def _messages(given: InputMessage, mark: MarkImage | None) -> Iterable[Message]:
    """Convert one message to chat template messages.

    Each tool result becomes a message of its own.
    """
    if isinstance(given.content, str):
        yield {"role": given.role, "content": given.content}
        return
    message: Message = {"role": given.role}
    shown, thoughts = [], []
    for part in given.content:
        if part.type == "tool_result":
            yield {
                "role": "tool",
                "tool_call_id": part.tool_use_id,
                "content": text_of(part.content, mark),
            }
        elif part.type == "tool_use":
            message.setdefault("tool_calls", []).append(tool_call(part.id, part.name, part.input))
        elif part.type == "thinking":
            thoughts.append(part.thinking)
        elif part.type != "redacted_thinking":
            shown.append(part.model_dump())
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    if shown or given.role == "assistant":
        yield {**message, "content": text_of(shown, mark)}


def _effort(body: Body) -> str | None:
    """The reasoning effort. In this protocol a model thinks only when it is asked to."""
    stated = body.output_config.effort if body.output_config else None
    if body.thinking is None:
        return stated or "none"
    if body.thinking.type == "disabled":
        return "none"
    budget = body.thinking.budget_tokens
    if stated or budget is None:
        return stated
    return next((effort for below, effort in EFFORTS if budget < below), "high")


class Messages(ProtocolHandler):
    """/v1/messages."""

    def read(self, body: Json) -> None:
        request, self.id = validated(Body, body), new_id("msg_")
        choice = request.tool_choice or ToolChoice()
        tools = [tool for entry in request.tools or () if (tool := entry.tool())]
        hosted = {entry.name for entry in request.tools or ()} - {tool.name for tool in tools}
        is_named = choice.type == "tool" and choice.name not in hosted
        allowed_tools = [choice.name] if is_named else None
        if choice.type == "none":
            allowed_tools = []
        messages: list[Message] = []
        if request.system:
            system = text_of(request.system, self.marker_for("system"))
            messages.append({"role": "system", "content": system})
        for index, given in enumerate(request.messages):
            messages += _messages(given, self.marker_for(f"messages[{index}]"))
        self.prompt = Conversation(
            messages=messages,
            tools=tools,
            allowed_tools=allowed_tools,
            must_call=is_named or (choice.type == "any" and bool(tools)),
            is_parallel=not (choice.disable_parallel_tool_use or is_named),
            effort=_effort(request),
        )
        # A limit of 0 only fills the prefix cache. Prefill ends with one token, which is dropped.
        self._only_prefills = body.get("max_tokens") == 0
        self.set_max_tokens(1 if self._only_prefills else body.get("max_tokens"))
        self.overrides["stop"] = body.get("stop_sequences")
        if request.thinking and request.thinking.budget_tokens is not None:
            self.overrides["reasoning_budget"] = request.thinking.budget_tokens
        wanted_format = request.output_format
        if request.output_config and request.output_config.format:
            wanted_format = request.output_config.format
        if wanted_format:
            if "schema" not in wanted_format:
                raise OptionError("The output format needs a schema.")
            self.set_format(schema_grammar(wanted_format["schema"]))

    def encode(self, piece: Piece) -> str:
        return "" if self._only_prefills else super().encode(piece)

    @staticmethod
    def _event(kind: str, **fields: Any) -> str:
        return sse_event({"type": kind, **fields}, named=True)

    def _message(self, **fields: Any) -> Json:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
            **fields,
        }

    @staticmethod
    def _content(block: Block, done: bool = True) -> Json:
        if block.kind == "reasoning":
            signature = SIGNATURE if done else ""
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        try:
            given = json.loads(block.text)
        except (ValueError, RecursionError):  # not begun yet, or cut short
            given = {}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": given}

    def _delta(self, kind: str, **fields: str) -> str:
        return self._event(
            "content_block_delta", index=len(self.blocks) - 1, delta={"type": kind, **fields}
        )

    def opening(self) -> Iterable[str]:
        yield self._event("message_start", message=self._message())

    def keep_alive(self) -> str:
        return self._event("ping")

    def open_block(self, block: Block) -> Iterable[str]:
        yield self._event(
            "content_block_start",
            index=len(self.blocks) - 1,
            content_block=self._content(block, done=False),
        )

    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        if block.kind == "call":
            yield self._delta("input_json_delta", partial_json=text)
        elif block.kind == "text":
            yield self._delta("text_delta", text=text)
        else:
            yield self._delta("thinking_delta", thinking=text)

    def close_block(self, block: Block) -> Iterable[str]:
        if block.kind == "reasoning":
            yield self._delta("signature_delta", signature=SIGNATURE)
        yield self._event("content_block_stop", index=len(self.blocks) - 1)

    def closing(self, result: Result) -> Iterable[str]:
        message = self.whole(result)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        yield self._event("message_delta", delta=ending, usage=message["usage"])
        yield self._event("message_stop")

    def _stop_reason(self, result: Result) -> str:
        if self._only_prefills:
            return "max_tokens"
        if result.finish_reason == "length":
            is_at_limit = result.stats.generated_tokens == self.overrides["max_tokens"]
            is_full = self.prompt_tokens + len(result.tokens) >= self.context_window
            return "model_context_window_exceeded" if is_full and not is_at_limit else "max_tokens"
        if result.stop_string:
            return "stop_sequence"
        return "tool_use" if self.calls else "end_turn"

    def whole(self, result: Result) -> Json:
        stats = result.stats
        return self._message(
            content=[self._content(block) for block in self.blocks],
            stop_reason=self._stop_reason(result),
            stop_sequence=result.stop_string,
            usage={
                "input_tokens": stats.prompt_tokens - stats.cached_tokens,
                "cache_read_input_tokens": stats.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": 0 if self._only_prefills else stats.generated_tokens,
            },
        )

    @staticmethod
    def error(failure: Failure) -> Json:
        message = failure.message
        if failure.overflow:  # Claude Code matches these words, and then compacts its history
            tokens, window = failure.overflow
            message = f"prompt is too long: {tokens} tokens > {window - 1} maximum"
        kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def streamed_error(self, failure: Failure) -> Iterable[str]:
        yield sse_event(self.error(failure), named=True)
