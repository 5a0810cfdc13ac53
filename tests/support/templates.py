"""Tiny models behind the real chat templates, which ../shared has."""

import json

import pytest

import mtplx
from mtplx.chat.conversation import Conversation, tool_call
from mtplx.chat.prompt import render
from tests.support import tiny

GEMMA_TOKENS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
NAMES = {
    "qwen": "Qwen3.8",
    "glm": "GLM-4.7-Flash",
    "glm-4.5": "GLM-4.5",
    "gemma": "gemma-4-31B-it",
    "deepseek": "DeepSeek-V3.1",
    "r1": "DeepSeek-R1",
}
ALL = [*NAMES, "dsml", "plain"]  # the last has neither tools nor reasoning


def load(name, folder):
    template = tiny.TEMPLATE
    if name in NAMES:
        path = tiny.SHARED / "templates" / f"{NAMES[name]}.jinja"
        if not path.exists():
            pytest.skip("the real templates are absent")
        template = path.read_text()
    tiny.write(folder, "llama")
    special = [*tiny.SPECIAL[:2], *GEMMA_TOKENS] if name == "gemma" else tiny.SPECIAL
    tiny.save_tokenizer(folder, template, special)
    changes = {"config.json": {"max_position_embeddings": 8192}}
    if name == "dsml":
        changes["tokenizer_config.json"] = {"chat_template_type": "deepseek_v32"}
    for file, change in changes.items():
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    return mtplx.load(folder)


def written_calls(model, *calls):
    """The calls, each a name and its arguments, as the model's template writes them."""
    entries = [tool_call(str(number), *call) for number, call in enumerate(calls)]
    messages = [
        {"role": "user", "content": "«question»"},
        {"role": "assistant", "content": "", "tool_calls": entries},
    ]
    text = render(Conversation(messages=messages), model.chat_format).text
    tool_format = model.chat_format.tool_format
    end = tool_format.last or tool_format.end
    return text[text.index(tool_format.opener) : text.rindex(end) + len(end)]
