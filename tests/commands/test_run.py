"""`mtplx run`."""

import json
import re
import shutil

import pytest

from mtplx.commands import shared

SUMMARY = r"speculation: \d\.\d\d tokens/forward \(\d+ forwards per 20 tokens\) \| MTP acceptance \d+% \(\d+/\d+\)"


def test_run(cli, checkpoint):
    options = "--model", checkpoint(), "--max-tokens", 20, "--ignore-eos"
    streamed = cli("run", "Hello", *options, "--depth", 2)
    assert re.match(SUMMARY, streamed.stderr)
    reply = json.loads(
        cli("run", *options, "--json", "--generation-mode", "ar", input="\ufeffHello\r\n").stdout
    )
    assert (reply["text"] + "\n").encode() == streamed.stdout_bytes
    assert (len(reply["tokens"]), reply["finish_reason"]) == (20, "length")
    expected = {"generated_tokens": 20, "forwards": 20, "drafted": 0, "depth": 0, "ranks": 1}
    assert expected.items() <= reply["stats"].items()
    assert (
        json.loads(cli("run", "Hello", "--raw", "--json", *options).stdout)["stats"][
            "prompt_tokens"
        ]
        == 5
    )


@pytest.fixture
def asked(cli, llama, monkeypatch):
    """Runs the command with a model that is loaded already. Returns its --model and its prompt."""
    seen, job_for = {}, llama.job_for

    def load(given, advise):
        seen["model"] = given["model"]
        return llama

    def record(prompt, options, **arguments):
        seen["prompt"] = prompt
        return job_for(prompt, llama.options(max_tokens=1), **arguments)

    monkeypatch.setattr(shared, "load", load)
    monkeypatch.setattr(llama, "job_for", record)

    def run(*arguments, input=None):
        cli("run", *arguments, input=input)
        return seen["model"], seen["prompt"]

    return run


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        (["Why?"], "\ufeff  a\r\n  b\r\n\r\n", "  a\n  b\n\nWhy?"),
        (["Why?", "--stdin"], "a".encode("utf-16"), "a\n\nWhy?"),
        (["Why?", "--no-stdin"], b"\xff", "Why?"),
        (["Why?"], " \n", "Why?"),
        ([""], "a\n", "a"),
        (["b", "--raw"], "a \n", "a \nb"),
    ],
)
def test_piped_text_joins_the_prompt(asked, arguments, piped, prompt):
    assert asked(*arguments, input=piped) == (None, prompt)


@pytest.mark.parametrize(
    ("arguments", "model", "prompt"),
    [
        (["qwen-3.5-4b"], "qwen-3.5-4b", "piped"),
        (["SmolLM2-135M", "Why", "not?", "--no-stdin"], "SmolLM2-135M", "Why not?"),
        (["me/absent", "Why?"], "me/absent", "piped\n\nWhy?"),
        (["qwen-3.5-4b", "--model", "mine", "--no-stdin"], "mine", "qwen-3.5-4b"),
        *(([word, "--no-stdin"], None, word) for word in ("and/or", ".", "x" * 300 + "/y")),
    ],
)
def test_a_model_by_position(asked, arguments, model, prompt):
    assert asked(*arguments, input="piped") == (model, prompt)


def test_a_folder_and_an_installed_model_by_position(asked, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(checkpoint(), tmp_path / ".lmstudio/models/me/mine")
    for name in (str(checkpoint()), "me/mine"):
        assert asked(name, input="piped") == (name, "piped")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["why", "not"], "in quotes"),
        (["qwen-3.5-4", "Why?"], "Did you mean qwen-3.5-4b?"),
        (["a", "b", "--model", "c"], "With --model"),
        (["a", "--raw", "--system", "b"], "--raw skips"),
        (["a", "--quiet", "--verbose"], "opposites"),
    ],
)
def test_mistakes_in_the_arguments(cli, arguments, cause):
    assert cause in cli("run", *arguments, code=1).stderr


def test_a_word_that_is_nearly_a_packs_name_gets_a_note(asked, caplog):
    assert asked("qwen3.5:4b") == (None, "qwen3.5:4b")
    assert "so it is the prompt. Did you mean qwen" in caplog.text


def test_quiet_prints_only_the_reply(cli, checkpoint):
    done = cli("run", checkpoint(), "Hello", "--quiet", "--max-tokens", 2, input="note")
    assert done.stdout and not done.stderr
