"""The commands, as a user types them. They assert on shapes and counts, never on speed."""

import csv
import json
import re
import subprocess
import sys

import pytest

import mtplx
from mtplx.bench.harnesses import HARNESSES
from mtplx.settings.config_file import read_config
from tests.support import tiny

SUMMARY = r"speculation: \d\.\d\d tokens/forward \(\d+ forwards per 20 tokens\) \| MTP acceptance \d+% \(\d+/\d+\)"


def test_help_waits_for_nothing_heavy():
    script = (
        "import sys, mtplx.cli; print({'mlx', 'numpy', 'pydantic', 'rich'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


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


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "x", "--model", "nothing"], "Unknown model 'nothing'"),
        (["run", "x", "--head", "./absent"], "does not exist"),
        (["run", "x", "--depth", 4], "--experimental"),
        (["run", "x", "--top-p", 2], "--top-p must be a number from 0 to 1"),
        (["run", "x" * 99, "--context-window", 50], "window of 50"),
        (["run", "x", "--grammar", "absent.gbnf"], "Cannot read absent.gbnf"),
        (["run", " "], "empty"),
        (["tune", "--depths", "1,5"], "cap of 3"),
        (["bench", "--harness", "depth-swep"], "Did you mean depth-sweep"),
        (["bench", "--plot", "a.bmp"], ".png"),
        (["serve", "--host", "0.0.0.0"], "--api-key"),
    ],
)
def test_mistakes_get_one_message(cli, checkpoint, monkeypatch, arguments, cause):
    monkeypatch.setenv("MTPLX_MODEL", str(checkpoint()))
    result = cli(*arguments, code=1)
    assert cause in result.stderr.splitlines()[-1]
    assert not result.stdout


def test_chat_keeps_and_clears_its_history(cli, checkpoint, monkeypatch):
    from mtplx.models.tokenizer import Tokenizer

    seen, render = [], Tokenizer.render
    monkeypatch.setattr(
        Tokenizer, "render", lambda self, m: seen.append([t["role"] for t in m]) or render(self, m)
    )
    cli(
        "chat",
        "--model",
        checkpoint(),
        "--max-tokens",
        3,
        "--system",
        "Be brief",
        input="a\nb\n/clear\nc\n/exit\nd\n",
    )
    conversations = [roles for roles in seen if roles[0] == "system"]  # less the template's probe
    assert conversations == [
        ["system", "user"],
        ["system", "user", "assistant", "user"],
        ["system", "user"],
    ]


def test_models_and_inspect(cli, checkpoint):
    assert {"smollm2-135m", "qwen-3.8-27b"} <= {
        m["name"] for m in json.loads(cli("models", "--json").stdout)["models"]
    }
    facts = json.loads(cli("inspect", checkpoint("qwen3_5_moe"), "--json").stdout)
    assert (facts["family"], facts["problems"]) == ("Qwen", [])
    assert (facts["head"]["experts"], facts["head"]["norm_encoding"]) == (
        "per expert",
        "delta (judged from the values)",
    )
    assert (
        "does not fit"
        in cli("inspect", checkpoint("qwen3_5_moe"), "--head", checkpoint("qwen3_5")).stdout
    )
    assert "draft-mtp" in cli("inspect", checkpoint("gemma4")).stdout


def test_tune_stores_what_it_prints(cli, config, checkpoint):
    options = "tune", "--model", checkpoint(), "--budget", 1, "--max-tokens", 30
    report = json.loads(cli(*options, "--json", "--no-save", "--depths", "1,2").stdout)
    assert [row["depth"] for row in report["candidates"]] == [0, 1, 2]
    assert all(row["tok_s"] > 0 and row["tokens_per_forward"] >= 1 for row in report["candidates"])
    assert not config.exists()
    printed = cli(*options).stdout.splitlines()[-1]
    (profile,) = read_config(config).profiles
    assert printed == f"Depth = {profile.depth} (optimal)"
    again = cli(*options)
    assert ("--retune" in again.stderr, again.stdout.splitlines()[-1]) == (True, printed)
    reply = json.loads(
        cli(
            "run",
            "x",
            "--model",
            checkpoint(),
            "--max-tokens",
            2,
            "--generation-mode",
            "mtp",
            "--json",
        ).stdout
    )
    assert reply["stats"]["depth"] == profile.depth


def test_a_trimmed_vocabulary_that_wins_its_race_is_stored_and_used(
    cli, config, checkpoint, monkeypatch
):
    def trimmed(race):
        return next(setting for setting in race.samples[0] if setting.draft_vocab)

    monkeypatch.setattr("mtplx.tuning.tuner.DRAFT_VOCABULARY", 32)
    monkeypatch.setattr("mtplx.tuning.race.Race.winner", trimmed)
    printed = cli("tune", "--model", checkpoint(), "--budget", 1, "--depths", 1).stdout
    assert "from the first 32 tokens" in printed
    assert mtplx.load(checkpoint()).options().speculation.draft_vocab == 32


def test_an_interrupted_tune_stores_nothing(cli, config, checkpoint, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("mtplx.tuning.race.Race.run", interrupt)
    cli("tune", "--model", checkpoint(), "--budget", 1, code=1)
    assert not config.exists()


@pytest.mark.parametrize(
    ("declared", "cause"), [("absolute", "Read as delta"), (None, "untrained")]
)
def test_doctor_names_why_drafts_are_rejected(cli, tmp_path, declared, cause):
    (config, weights), _ = tiny.parts("qwen3_5")
    if declared:
        tiny.make_agreeable("qwen3_5", weights, None)
    tiny.save_tokenizer(tiny.save(tmp_path, {**config, "mtp_norm_encoding": declared}, weights))
    report = json.loads(cli("doctor", "--model", tmp_path, "--json", code=1).stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["healthy"], checks["acceptance"]["ok"], checks["agreement"]["ok"]) == (
        False,
        False,
        True,
    )
    assert cause in checks["acceptance"]["detail"]


@pytest.mark.parametrize("harness", HARNESSES)
def test_each_harness_gives_a_table_a_csv_and_a_plot(cli, checkpoint, tmp_path, harness):
    (tmp_path / "p.jsonl").write_text('{"kind": "=1+1", "prompt": "Hello there"}')
    sizes = {"length-sweep": "10,30", "context-sweep": "90,200", "concurrency": "1,2"}.get(
        harness, "1"
    )
    options = [
        "--model",
        checkpoint(),
        "--harness",
        harness,
        "--prompts",
        tmp_path / "p.jsonl",
        "--sizes",
        sizes,
    ]
    options += [
        "--max-tokens",
        20,
        "--ignore-eos",
        "--csv",
        tmp_path / "o.csv",
        "--plot",
        tmp_path / "o.png",
    ]
    table = cli("bench", *options).stdout.splitlines()
    with (tmp_path / "o.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(table) == 3 + len(rows)
    assert all(
        float(row["speedup_low"]) <= float(row["speedup_high"]) and float(row["tok_s"]) > 0
        for row in rows
    )
    assert all(
        row["same_text"] == "True"
        for row in rows
        if "same_text" in row and row.get("sampling") != "probabilistic"
    )
    assert {row.get("workload") for row in rows} <= {None, "'=1+1", "all"}
    assert (tmp_path / "o.png").read_bytes().startswith(b"\x89PNG")


def test_the_repro_script_is_the_depth_sweep(checkpoint):
    script = tiny.FIXTURES.parents[1] / "benchmarks" / "repro_a3b_depth_default.py"
    command = [sys.executable, script, "--model", checkpoint(), "--max-tokens", "8", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [row["depth"] for row in report["rows"]] == [0, 1, 2, 3]
    assert report["machine"]["chip"]


LLAMA_LOG = """\
\x1b[34m0.01.2\x1b[0m slot print_timing: id 0 | prompt eval time =     900.00 ms /    30 tokens (30 ms per token)
\x1b[32mI\x1b[0m slot print_timing: id 0 |        eval time =    1000.00 ms /   100 tokens (10 ms per token)
slot print_timing: id 0 | draft acceptance = 0.50000 (   60 accepted /   120 generated), mean len =  2.50
       eval time =    3000.00 ms /   100 tokens (30 ms per token)
draft acceptance rate = 0.25000 (   20 accepted /    80 generated)
       eval time =    9999.00 ms /   1"""


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-16", "\r\n"), ("utf-8-sig", "\r")]
)
def test_report_reads_both_kinds_of_log(cli, checkpoint, tmp_path, encoding, ending):
    options = (
        "run",
        "Hello",
        "--model",
        checkpoint(),
        "--max-tokens",
        20,
        "--ignore-eos",
        "--json",
        "--depth",
    )
    runs = [cli(*options, depth) for depth in (0, 2, 2)]
    (tmp_path / "ours.log").write_text(
        "".join(run.stderr for run in runs) + runs[0].stderr[:-9], encoding, newline=ending
    )
    (tmp_path / "llama.log").write_text(LLAMA_LOG, encoding, newline=ending)
    plain, drafted, llama = json.loads(
        cli("report", tmp_path / "ours.log", tmp_path / "llama.log", "--json").stdout
    )["rows"]
    stats = json.loads(runs[1].stdout)["stats"]
    assert (plain["requests"], plain["acceptance"], drafted["requests"]) == (1, None, 2)
    assert (drafted["acceptance"], drafted["mean_draft_length"]) == (
        stats["acceptance"],
        stats["mean_draft_length"],
    )
    assert "depth=2" in drafted["differs"]
    assert "model=" not in drafted["differs"]
    assert [llama[key] for key in ("requests", "tok_s", "acceptance", "mean_draft_length")] == [
        2,
        50,
        0.4,
        3,
    ]
