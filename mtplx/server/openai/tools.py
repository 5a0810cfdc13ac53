"""Tools and response formats, as chat completions and the Responses API declare them."""

from typing import Any

import pydantic

from mtplx.chat.conversation import (
    Conversation,
    Tool,
    custom_tool,
)
from mtplx.server.protocol import (
    Entries,
    Json,
    schema_grammar,
    validated,
)
from mtplx.types import Grammar, OptionError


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
