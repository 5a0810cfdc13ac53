"""The Python API: system prompts, tools, reasoning and batches."""

import pytest

import mtplx
from mtplx.engine.job import InputProcessor
from mtplx.engine.round.engine import Engine
from tests.support.scenarios import assert_holds_nothing
from tests.support.scripted import scripted_new_job

CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
}


def weather(city: str, days: int = 1):
    """The forecast.

    Args:
        city: Where.
        days: For how long.
    """


@pytest.fixture
def scripted(chat_model, monkeypatch):
    """Makes Qwen's template say the given replies in turn. Returns the model and its prompts."""

    def script(*replies):
        prompts = []

        def choose(prompt):
            prompts.append(prompt)
            return replies[len(prompts) - 1]

        monkeypatch.setattr(InputProcessor, "new_job", scripted_new_job(choose))
        return chat_model("qwen"), prompts

    return script


@pytest.mark.parametrize(
    "tool",
    [
        weather,
        {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
        {"name": "weather", "input_schema": PARAMETERS},
    ],
)
def test_reasoning_answer_and_calls_come_apart(scripted, tool):
    reply = f"I should look.\n</think>\n\nOne moment.\n\n{CALL}"
    model, prompts = scripted(reply)
    pieces = list(model.stream("Coat?", tools=[tool], system="Be brief."))
    result = pieces[-1].result
    assert (result.text, result.reasoning, result.answer) == (
        reply,
        "I should look.",
        "One moment.",
    )
    assert result.tool_calls == [
        mtplx.ToolCall("call00000", "weather", {"city": "Oslo", "days": 3})
    ]
    assert "".join(piece.answer for piece in pieces) == result.answer
    assert "Be brief." in prompts[0] and '"city"' in prompts[0]


def test_a_result_goes_back_as_a_message(scripted):
    model, prompts = scripted(*[f"Hm.\n</think>\n\n{CALL}"] * 2)
    messages = [{"role": "user", "content": "Coat?"}]
    first = model.generate(messages, tools=[weather])
    messages += [first.message, {"role": "tool", "tool_call_id": "call00000", "content": "Rain"}]
    second = model.generate(messages, tools=[weather])
    assert prompts[1].startswith(prompts[0] + first.text) and "Rain" in prompts[1]
    assert [call.id for call in second.tool_calls] == ["call00001"]


def test_a_call_that_is_cut_short_is_only_text(scripted):
    model, _ = scripted(CALL)
    length = len(model.tokenizer.encode(CALL[: CALL.index("lo\n")], False))
    result = model.generate("Coat?", tools=[weather], reasoning_effort="none", max_tokens=length)
    assert (result.finish_reason, result.tool_calls) == ("length", [])
    assert result.answer.startswith('\nweather({"city"')


def test_the_reasoning_effort_reaches_the_template(scripted):
    model, prompts = scripted("Yes.", "Yes.")
    off, on = (model.generate("Hi", reasoning_effort=effort) for effort in ("none", "high"))
    assert (off.reasoning, off.answer, on.reasoning, on.answer) == ("", "Yes.", "Yes.", "")
    assert prompts[0].rstrip().endswith("</think>")


def test_a_system_prompt_is_the_same_as_a_system_message(llama):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    job = llama.job_for("Hi", llama.options(), system="Be brief.")
    assert list(job.sequence.request.prompt) == llama.encode(messages) != llama.encode("Hi")


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ("Hi", {"raw": True, "system": "x"}, "raw prompt"),
        ([1, 2], {"tools": [weather]}, "raw prompt"),
        (None, {}, "A prompt is text"),
        ([{"content": "Hi"}], {"system": "x"}, "needs a `role`"),
        ("Hi", {"system": 3}, "system must be text"),
        ("Hi", {"reasoning_effort": "hard"}, "effort must be none"),
        ("Hi", {"tools": weather}, "must be a list"),
        ("Hi", {"tools": [{"type": "function"}]}, "with a `name`"),
        ("Hi", {"tools": [{"name": "f", "parameters": "x"}]}, "must be a JSON schema"),
        ("Hi", {"tools": [lambda city: city]}, "needs type hints"),
    ],
)
def test_a_mistake_is_named(llama, prompt, arguments, message):
    with pytest.raises(mtplx.OptionError, match=message):
        llama.generate(prompt, max_tokens=1, **arguments)


def test_a_batch_shares_passes_and_gives_each_prompt_its_own_reply(llama, monkeypatch):
    prompts = [f"Question {'?' * n}" for n in range(7)]
    options = {"max_tokens": 48, "seed": 5, "temperature": 1, "ignore_eos": True, "system": "x"}
    alone = [llama.generate(prompt, **options).tokens for prompt in prompts]
    sizes, launch = [], Engine.launch
    monkeypatch.setattr(
        Engine,
        "launch",
        lambda self, batch, *rest: sizes.append(len(batch)) or launch(self, batch, *rest),
    )
    results = llama.generate_batch(iter(prompts), batch_size=3, **options)
    assert [result.tokens for result in results] == alone
    assert (max(sizes), len(set(map(tuple, alone)))) == (3, 7)
    assert llama.generate_batch([]) == []
    assert_holds_nothing(llama.engine)


def test_a_bad_prompt_in_a_batch_is_found_before_any_runs(llama, monkeypatch):
    monkeypatch.delattr(Engine, "launch")
    with pytest.raises(mtplx.OptionError, match=r"(?s)Token ids.*index 1"):
        llama.generate_batch(["Hi", [10**9]])
    with pytest.raises(mtplx.OptionError, match="list of prompts"):
        llama.generate_batch("Hi")
