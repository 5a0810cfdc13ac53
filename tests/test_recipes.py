"""Run the code blocks of docs/extending.md, and see each addition used."""

import json
import re
import shlex
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from mtplx.bench.harnesses import HARNESSES
from mtplx.engine.drafting.registry import DRAFTERS
from mtplx.models.decoder import DecoderTarget
from mtplx.models.families import FAMILIES
from mtplx.models.generic import GenericTarget
from mtplx.server.app import PROTOCOLS, create_app
from mtplx.server.guards import Access
from mtplx.server.service import Service
from tests.support import tiny
from tests.support.models import load, load_stock
from tests.support.replies import assert_same_reply

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])


def block(heading, language):
    (code,) = re.findall(f"```{language}\n(.*?)```", SECTIONS[heading], re.DOTALL)
    return code


def command(heading):
    program, *arguments = shlex.split(block(heading, "sh"))
    assert program == "mtplx"
    return arguments


@pytest.fixture
def follow():
    """Run a recipe's Python. The tables are put back afterwards."""
    tables = [(table, table.copy()) for table in (DRAFTERS, PROTOCOLS, HARNESSES)]
    families = FAMILIES.copy()
    yield lambda heading: exec(block(heading, "python"), {"__name__": __name__})
    FAMILIES[:] = families
    for table, entries in tables:
        table.clear()
        table.update(entries)


def test_every_recipe_is_tested_and_names_files_that_exist():
    assert list(SECTIONS) == ["A drafter", "A family", "A protocol", "A harness"]
    paths = re.findall(r"`((?:mtplx|tests)/[\w/.]+)`", PAGE)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_a_drafter(follow, cli, checkpoint, config):
    config.write_text("[logit_bias]\n45 = 22\n46 = 20\n")  # mostly dashes
    options = "--model", checkpoint(), "--max-tokens", 24, "--temperature", 1, "--seed", 1
    assert "repeat" in cli(*command("A drafter"), *options, code=1).output
    follow("A drafter")
    drafted = json.loads(cli(*command("A drafter"), *options).stdout)
    plain = json.loads(
        cli("run", "--depth", 0, "--json", command("A drafter")[-1], *options).stdout
    )
    assert drafted["tokens"] == plain["tokens"]
    ((source, tally),) = drafted["stats"]["by_source"].items()
    assert source == "repeat"
    assert 0 < tally["accepted"] < tally["drafted"]


@pytest.mark.parametrize("load", [load, load_stock], ids=["kernels", "mac"])
def test_a_family(follow, tmp_path, load):
    (config, weights), _ = tiny.parts("llama")
    weights = {name: weight for name, weight in weights.items() if not name.startswith("mtp.")}
    config |= {"model_type": "ernie4_5", "use_bias": False}
    folder = tiny.save_tokenizer(tiny.save(tmp_path, config, weights))
    options = {"quantize": "none", "max_tokens": 8, "ignore_eos": True, "logprobs": 2}
    before = load(folder, **options)
    follow("A family")
    after = load(folder, **options)
    assert isinstance(before.loaded.target, GenericTarget)
    assert isinstance(after.loaded.target, DecoderTarget)
    assert_same_reply(after.generate("Hello"), before.generate("Hello"), tolerance=0.02)


@pytest.fixture
def client(follow, checkpoint):
    follow("A protocol")
    service = Service(load(checkpoint()), parallel=1, queue_limit=1)
    try:
        with TestClient(create_app(service, Access()), "http://localhost") as client:
            yield client
    finally:
        service.engine_thread.stop()


def test_a_protocol(client, llama):
    letters = {"logit_bias": dict.fromkeys(b"abcdef", 20), "temperature": 1, "seed": 1}
    expected = llama.generate("Hello", raw=True, max_tokens=6, **letters).text
    body = {"text": "Hello", "limit": 6, **letters}
    assert len(expected) == 6
    assert client.post("/generate", json=body).json() == {
        "text": expected,
        "finish_reason": "length",
    }
    streamed = client.post("/generate", json=body | {"stream": True}).text
    frames = [json.loads(data) for data in re.findall("data: (.*)", streamed)]
    assert "".join(frame["text"] for frame in frames) == expected
    assert frames[-1]["finish_reason"] == "length"
    refused = client.post("/generate", json={"limit": 6})
    assert (refused.status_code, "text: Field required" in refused.text) == (400, True)


def test_a_protocol_refuses_in_its_own_form(client):
    assert client.post("/generate", json={}).json() == {"problem": "text: Field required."}


def test_a_harness(follow, cli, checkpoint, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Say one two, one two.\n")
    options = "--model", checkpoint(), "--max-tokens", 12, "--prompts", prompts
    follow("A harness")
    rows = json.loads(cli(*command("A harness"), *options).stdout)["rows"]
    assert [(row["n_max"], row["same_text"]) for row in rows] == [(2, True), (8, True)]
    assert all(column in rows[0] for column in HARNESSES["ngram-sweep"].columns)
