"""OpenAI's Responses API."""

import itertools
import json
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import pydantic

from mtplx.chat.content import MarkImage
from mtplx.chat.conversation import Conversation, Tool, custom_input, custom_tool
from mtplx.server.guards import MAX_BODY_BYTES, MAX_OBJECTS, RequestRejected
from mtplx.server.openai.errors import error_body
from mtplx.server.openai.tools import Function, choose_tools, format_grammar
from mtplx.server.protocol import (
    MAX_NAME_LENGTH,
    Block,
    Entries,
    Failure,
    Json,
    ProtocolHandler,
    new_id,
    sse_event,
    timings,
    validated,
)
from mtplx.server.response_items import Item, messages_of, qualified_name
from mtplx.server.response_store import NotStored, ResponseStore, Turn
from mtplx.stats import Result
from mtplx.types import OptionError


class ToolEntry(Function):
    type: str
    name: str = pydantic.Field("", max_length=MAX_NAME_LENGTH)
    format: Json | None = None
    tools: Entries["ToolEntry"] | None = None  # of a namespace


class Format(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = pydantic.Field(None, alias="schema")


class Text(pydantic.BaseModel):
    format: Format | None = None


class Reasoning(pydantic.BaseModel):
    effort: str | None = None


class Body(pydantic.BaseModel):
    input: Entries[Item]
    previous_response_id: str | None = None
    store: bool | None = None
    instructions: str | None = None
    tools: Entries[ToolEntry] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None


class PreviousResponseMissing(RequestRejected):
    def __init__(self, response_id: str, reason: NotStored) -> None:
        message = (
            f"Previous response with id {response_id[:100]!r} not found. {reason} "
            "Send the whole conversation as input."
        )
        self.failure = Failure(
            400, message, param="previous_response_id", code="previous_response_not_found"
        )


class Responses(ProtocolHandler):
    """/v1/responses."""

    streams_overflow = True  # Codex compacts only on a response.failed event
    error = staticmethod(error_body)
    store: ClassVar[ResponseStore] = ResponseStore()  # for all models, loaded or not

    def read(self, body: Json) -> None:
        if body.get("conversation"):
            raise OptionError(
                "conversation is not supported. Use previous_response_id, or send the whole "
                "conversation as input."
            )
        if body.get("previous_response_id") and body.get("input") is None:
            body = {**body, "input": []}
        if isinstance(body.get("input"), str):
            body = {**body, "input": [{"content": body["input"]}]}
        request = validated(Body, body)
        self.id, self._sequence_numbers = new_id("resp_"), itertools.count()
        self._is_stored = request.store is not False
        self._previous = self._previous_turn(request.previous_response_id)
        self._input = [item.reduced(self.sees_images) for item in self._resolved(request.input)]
        earlier = self._previous.conversation() if self._previous else []
        if len(earlier) + len(self._input) > MAX_OBJECTS:
            raise OptionError(f"The conversation is over the limit of {MAX_OBJECTS} items.")
        self._echoed_fields = {
            "store": self._is_stored,
            "previous_response_id": request.previous_response_id or None,
            "tools": body.get("tools") or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
        }
        self._tool_entries: dict[str, tuple[str | None, ToolEntry]] = {}
        system = (
            [{"role": "system", "content": request.instructions}] if request.instructions else []
        )
        self.prompt = Conversation(
            messages=system + messages_of(self._marked_items(earlier)),
            tools=list(self._tools(request.tools or [], None)),
            is_parallel=request.parallel_tool_calls is not False,
            effort=request.reasoning.effort if request.reasoning else None,
        )
        choose_tools(self.prompt, request.tool_choice)
        self.set_max_tokens(body.get("max_output_tokens"))
        if request.text and (wanted := request.text.format):
            self.set_format(format_grammar(wanted.type, wanted.json_schema))

    def _marked_items(self, earlier: list[Json]) -> Iterable[tuple[Item, MarkImage | None]]:
        for index, stored in enumerate(earlier):
            yield Item.model_validate(stored), self.marker_for(f"stored item {index}")
        for index, item in enumerate(self._input):
            yield item, self.marker_for(f"input[{index}]")

    def _previous_turn(self, response_id: str | None) -> Turn | None:
        if not response_id:
            return None
        try:
            return self.store.turn(response_id)
        except NotStored as reason:
            raise PreviousResponseMissing(response_id, reason) from None

    def _resolved(self, items: list[Item]) -> Iterable[Item]:
        """The items, with each reference replaced by the stored item that it names."""
        referred_bytes = 0
        for item in items:
            if not item.is_reference:
                yield item
                continue
            if not (stored := self.store.item(item.id or "")):
                raise OptionError(
                    f"Item with id {(item.id or '')[:100]!r} not found, since no stored response "
                    "has it. Send items whole, with store set to false."
                )
            referred_bytes += len(stored)
            if referred_bytes > MAX_BODY_BYTES:
                raise OptionError(
                    f"The items referred to are over the limit of {MAX_BODY_BYTES >> 20} MiB."
                )
            yield Item.model_validate(json.loads(stored))

    def _tools(self, entries: list[ToolEntry], namespace: str | None) -> Iterable[Tool]:
        """The tools to show the model, with namespaces flattened.

        Hosted tools, such as web search, are skipped.
        """
        for entry in entries:
            if entry.type == "namespace":
                yield from self._tools(entry.tools or [], entry.name)
            elif entry.type in ("function", "custom") and entry.name:
                tool = entry.tool()._replace(name=qualified_name(namespace, entry.name))
                self._tool_entries[tool.name] = namespace, entry
                if entry.type == "custom":
                    grammar = (entry.format or {}).get("definition")
                    tool = custom_tool(tool.name, tool.description, grammar)
                yield tool

    def _event(self, kind: str, **fields: Any) -> str:
        return sse_event(
            {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields},
            named=True,
        )

    def _response(self, status: str, **fields: Any) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            **self._echoed_fields,
            **fields,
        }

    def _is_custom(self, block: Block) -> bool:
        return (
            block.name in self._tool_entries and self._tool_entries[block.name][1].type == "custom"
        )

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "summary_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _item(self, block: Block, done: bool = True) -> Json:
        item: Json = {"id": f"item_{block.id}", "status": "completed" if done else "in_progress"}
        if done and block.is_broken_call:
            item["status"] = "incomplete"
        parts = [self._part(block)] if done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": parts}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": parts}
        item |= {"call_id": f"call_{block.id}", "name": block.name}
        namespace, entry = self._tool_entries.get(block.name, (None, None))
        if namespace and entry:
            item |= {"namespace": namespace, "name": entry.name}
        if not self._is_custom(block):
            return {**item, "type": "function_call", "arguments": block.text}
        return {**item, "type": "custom_tool_call", "input": custom_input(block.text)}

    def _event_position(self, block: Block) -> Json:
        """The fields by which an event says which part of the output it belongs to."""
        position: Json = {"item_id": f"item_{block.id}", "output_index": len(self.blocks) - 1}
        if block.kind == "reasoning":
            position["summary_index"] = 0
        elif block.kind == "text":
            position["content_index"] = 0
        return position

    def opening(self) -> Iterable[str]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))

    def open_block(self, block: Block) -> Iterable[str]:
        yield self._event(
            "output_item.added",
            output_index=len(self.blocks) - 1,
            item=self._item(block, done=False),
        )
        if block.kind != "call":
            part = "content_part" if block.kind == "text" else "reasoning_summary_part"
            yield self._event(
                f"{part}.added", **self._event_position(block), part=self._part(block)
            )

    def extend_block(self, block: Block, text: str) -> Iterable[str]:
        position = self._event_position(block)
        if block.kind == "text":
            yield self._event("output_text.delta", **position, delta=text, logprobs=[])
        elif block.kind == "reasoning":
            yield self._event("reasoning_summary_text.delta", **position, delta=text)
        elif not self._is_custom(block):
            yield self._event("function_call_arguments.delta", **position, delta=text)

    def close_block(self, block: Block) -> Iterable[str]:
        position, item = self._event_position(block), self._item(block)
        if block.kind == "text":
            yield self._event("output_text.done", **position, text=block.text, logprobs=[])
            yield self._event("content_part.done", **position, part=self._part(block))
        elif block.kind == "reasoning":
            yield self._event("reasoning_summary_text.done", **position, text=block.text)
            yield self._event("reasoning_summary_part.done", **position, part=self._part(block))
        elif self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **position, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **position, input=item["input"])
        else:
            yield self._event(
                "function_call_arguments.done", **position, name=item["name"], arguments=block.text
            )
        yield self._event("output_item.done", output_index=position["output_index"], item=item)

    def closing(self, result: Result) -> Iterable[str]:
        response = self.whole(result)
        self._save(response)  # first, since the client may continue it as soon as it has the event
        yield self._event(response["status"], response=response)

    def _save(self, response: Json) -> None:
        if not self._is_stored:
            self.store.decline(self.id, "Its request set store to false.")
            return
        output = [Item.model_validate(item).reduced(False) for item in response["output"]]
        self.store.add(response, self._previous, [item.to_json() for item in self._input + output])

    def whole(self, result: Result) -> Json:
        stats, is_truncated = result.stats, result.finish_reason == "length"
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }
        return self._response(
            "incomplete" if is_truncated else "completed",
            output=[self._item(block) for block in self.blocks],
            incomplete_details={"reason": "max_output_tokens"} if is_truncated else None,
            usage=usage,
            timings=timings(stats),
        )

    def streamed_error(self, failure: Failure) -> Iterable[str]:
        error = error_body(failure)["error"]
        detail = {"code": error["code"] or "server_error", "message": error["message"]}
        yield self._event("failed", response=self._response("failed", error=detail))
