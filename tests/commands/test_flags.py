"""llama.cpp's spellings on the command line."""

import shlex

import pytest

from mtplx.cli import main
from mtplx.commands.serve import serve
from mtplx.commands.start import spec_for, start
from mtplx.settings.schema import Settings
from mtplx.settings.sources import from_flags
from mtplx.types import Grammar

GBNF = 'root ::= "yes" | "no"'


def settings_of(words):
    """What `serve` makes of these arguments. Its model is the first of its names."""
    given = serve.make_context("serve", list(words)).params
    return from_flags(Settings, given | {"model": next(iter(given["model"]), None)}).given()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        # The first four are the llama-server examples in llama.cpp's README.
        ("-m model.gguf --port 8080", {"model": "model.gguf", "port": 8080}),
        (
            "-m model.gguf -c 16384 -np 4",
            {"model": "model.gguf", "context_window": 16384, "parallel": 4},
        ),
        ("-m model.gguf -md draft.gguf", {"model": "model.gguf", "head": "draft.gguf"}),
        (
            "-m model.gguf --grammar-file grammar.gbnf",
            {"model": "model.gguf", "grammar": Grammar("gbnf", GBNF, "grammar.gbnf")},
        ),
        ("-n 5 -np 2 -ngl 99 -ngld all --jinja", {"max_tokens": 5, "parallel": 2}),
        ("-n5 -c4096 -np=2", {"max_tokens": 5, "context_window": 4096, "parallel": 2}),
        ("--ctx-size 0 --n-predict -1 -s -1 -np -1 -ngl -1", {"parallel": 4}),
        ("-fa -cb -s 7 --flash-attn auto --n-gpu-layers auto", {"seed": 7}),
        (
            "--draft 16 --draft-min 4 --draft-p-min 0.9",
            {"spec_draft_n_max": 16, "spec_draft_n_min": 4, "spec_draft_p_min": 0.9},
        ),
        ("--draft-max 64 --draft-min 48", {"spec_draft_n_max": 32, "spec_draft_n_min": 32}),
        ("--temp 0.6 --repeat-penalty 1.1", {"temperature": 0.6, "repetition_penalty": 1.1}),
        ("-hf me/large --model-draft me/small", {"model": "me/large", "head": "me/small"}),
        ("-l 15043+1 -l 7-2.5 -l 8=-1", {"logit_bias": {15043: 1, 7: -2.5, 8: -1}}),
        ("-r -end --stop -ctk", {"stop": ("-end", "-ctk")}),
        (f"--grammar '{GBNF}'", {"grammar": Grammar("gbnf", GBNF, "--grammar")}),
        ("-j {}", {"json_schema": Grammar("json_schema", "{}", "--json-schema")}),
    ],
)
def test_serve_and_start_take_llama_servers_lines(config, tmp_path, monkeypatch, line, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grammar.gbnf").write_text(GBNF)
    assert settings_of(shlex.split(line)) == expected
    spec = spec_for(start.make_context("start", shlex.split(line)).params)
    assert settings_of([*spec.arguments, f"--port={spec.port}"]) == {"port": 8000, **expected}


@pytest.mark.parametrize("command", ["serve", "start", "run"])
@pytest.mark.parametrize("line", ["-ctk q8_0", "-mg 0", "-sm none", "-nkvo", "-hff x", "-fa -ub 8"])
def test_another_flag_of_llama_cpp_is_not_read_as_a_short_one(cli, command, line):
    unknown = line.removeprefix("-fa ").split()[0]
    message = cli(command, *line.split(), code=2).stderr.splitlines()[-1]
    assert "No such option" in message and unknown in message


@pytest.mark.parametrize("flag", ["-ngl", "-fa"])
def test_an_ignored_flag_does_not_swallow_the_model(cli, flag):
    assert f"{flag} must be" in cli("serve", flag, "smollm2-135m", code=1).stderr


@pytest.mark.parametrize(
    "line",
    [
        "pull -m model.gguf",
        "pull models/Qwen3-Q4_K_M.GGUF",
        "pull -hf ggml-org/gemma-3-1b-it-GGUF:Q8_0",
        "pull smollm2-135m -md draft.gguf",
        "serve --port 0 smollm2-135m second.gguf",
    ],
)
def test_a_gguf_model_gets_advice(cli, line):
    message = cli(*line.split(), code=1).stderr
    assert f"{line.split()[-1]} is in the GGUF format" in message and "mlx-community" in message


def test_help_shows_one_short_form_for_an_option(cli):
    shown = cli("serve", "--help").stdout
    assert "  -c, --context-window TOKENS" in shown and "  -md, --head NAME" in shown
    assert "--model-draft" not in shown and "--gpu-layers" not in shown


@pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
def test_no_spelling_has_two_meanings(command):
    parameters = command.get_params(command.context_class(command))
    names = [name for each in parameters for name in (*each.opts, *each.secondary_opts)]
    assert len(names) == len(set(names))
