"""Fill-in-the-middle over HTTP: /infill as editors call it, and `suffix` on /v1/completions."""

import json
import re

import httpx
import pytest

from tests.support import tiny
from tests.support.scripted import say, server_process

pytestmark = pytest.mark.xdist_group("server")

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
ENDS = ["<|fim_pad|>", "<|file_sep|>", "<|endoftext|>"]
WINDOW = 1000


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """A client of a model with a recurrent state, which resumes only from a snapshot."""
    folder = tiny.write(tmp_path_factory.mktemp("coder"), "qwen3_5", agreeable=True)
    tiny.save_tokenizer(folder, special=[*tiny.SPECIAL, *MARKERS, *ENDS])
    options = "--model", folder, "--disk-cache", "off", "--context-window", WINDOW
    with server_process(*options) as process, httpx.Client(base_url=process.url) as client:
        client.timeout = 60
        yield client


def infill(coder, reply="", **fields):
    body = {"input_prefix": "def f():\n", "input_suffix": say(reply), "n_predict": 50, **fields}
    return coder.post("/infill", json=body)


def test_both_routes_give_the_text_of_the_publishers_prompt(coder):
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}

    def complete(prompt, **fields):
        reply = coder.post("/v1/completions", json={"prompt": prompt, **options, **fields}).json()
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]

    expected = complete("<|fim_prefix|>a = f(<|fim_suffix|>)\n<|fim_middle|>")
    assert complete("a = f(", suffix=")\n") == expected
    body = {"input_prefix": "a = ", "prompt": "f(", "input_suffix": ")\n", **options}
    reply = coder.post("/infill", json=body).json()
    assert (reply["content"], reply["tokens_evaluated"], reply["stop_type"]) == (*expected, "limit")


@pytest.mark.parametrize("end", [*ENDS, MARKERS[0]])
def test_the_reply_ends_at_a_marker_but_a_plain_completion_does_not(coder, end):
    reply = infill(coder, f"pass{end}more").json()
    assert (reply["content"], reply["stop_type"]) == ("pass", "eos")
    plain = coder.post("/v1/completions", json={"prompt": say(f"pass{end}more"), "suffix": ""})
    assert plain.json()["choices"][0]["text"] == f"pass{end}more"


def test_a_stream_has_the_text_and_then_the_statistics(coder):
    events = infill(coder, "<think>x = 1; y", stream=True, stop=[";"]).text.split("\n\n")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events[:-1]]
    assert "".join(chunk["content"] for chunk in chunks if not chunk["stop"]) == "<think>x = 1"
    assert (last["stop"], last["content"], last["stopping_word"]) == (True, "", ";")
    assert (last["stop_type"], last["generation_settings"]["n_ctx"]) == ("word", WINDOW)


def test_an_editor_warms_the_cache_and_then_gets_the_fields_that_it_names(coder):
    files = [{"filename": "a.py", "text": "import os\n" * 30, "time": 1}]
    empty = {"input_prefix": "", "input_suffix": "", "prompt": ""}
    warm = infill(coder, **empty, input_extra=files, n_predict=0, t_max_predict_ms=1).json()
    assert (warm["content"], warm["tokens_predicted"]) == ("", 0)
    fields = ["content", "timings/cache_n", "truncated", "", "timings/other", "content/x"]
    reply = infill(
        coder, "a\n  b\nc", input_extra=files, n_indent=2, response_fields=fields, samplers=[]
    )
    cached = warm["tokens_evaluated"] - 1
    assert reply.json() == {"content": "a\n  b\n", "timings/cache_n": cached, "truncated": False}
    assert cached > 300
    assert re.search(r'"content"\s*:"', reply.text), "llama.vim drops any other reply"


def test_a_time_limit_ends_the_reply_with_its_line(coder):
    reply = infill(coder, "x" * 40 + "\nmore", t_max_predict_ms=1e-6).json()
    assert (reply["content"], reply["stop_type"]) == ("x" * 40 + "\n", "limit")


def test_context_files_are_dropped_to_fit_but_the_code_is_never_cut(coder):
    reply = infill(coder, "ok", input_extra=[{"text": "x" * WINDOW}, {"text": "y"}]).json()
    assert (reply["content"], reply["truncated"]) == ("ok", True)
    error = infill(coder, input_prefix="x" * WINDOW).json()["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/infill", {"input_prefix": "a", "input_suffix": "z"}, "no tokens for fill-in-the-middle"),
        ("/v1/completions", {"prompt": "a", "suffix": "z"}, "no tokens for fill-in-the-middle"),
        ("/v1/completions", {"prompt": [1], "suffix": "z"}, "must be strings"),
        ("/infill", {"input_prefix": "a"}, "input_suffix: Field required"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]}, "0.text"),
    ],
)
def test_what_cannot_be_filled_is_refused(http, path, body, message):
    reply = http.post(path, json=body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
