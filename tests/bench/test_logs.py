"""The log parser behind `mtplx report`, under any input."""

import contextlib
import json

import pytest
from hypothesis import example, given

import mtplx
from mtplx.bench.logs import compare
from tests.support import tiny
from tests.support.fuzzing import mangled, seeded

LLAMA_LOG = "eval time = 200.00 ms / 10 tokens\ndraft acceptance = 0.50 ( 4 accepted / 8 generated), mean len = 2.00\n"

LOG = (tiny.FIXTURES.parent / "frozen/server.log").read_text()


@seeded
@given(mangled(LOG + LLAMA_LOG))
@example(LOG.replace(" s) |", ".1 s) |"))
@example(LLAMA_LOG.replace("10 tokens", "9" * 400 + " tokens").replace("2.00", "0.50"))
def test_any_log_gives_sound_figures_or_a_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzz.log"
    path.write_bytes(text.encode())
    with contextlib.suppress(mtplx.MtplxError):
        rows = compare([path])
        json.dumps(rows, allow_nan=False)
        assert all(row["tok_s"] >= 0 and (row["mean_draft_length"] or 0) >= 0 for row in rows)


def read(tmp_path, text):
    (tmp_path / "log").write_text(text, encoding="utf-8")
    (row,) = compare([tmp_path / "log"])
    return row


@pytest.mark.parametrize(
    "text",
    [
        LOG.replace(" ", "\N{NO-BREAK SPACE}"),
        LOG.replace(" ", "\N{NARROW NO-BREAK SPACE}"),
        LOG.replace(" | ", "\t|  "),
        LOG.replace(".", ","),
        json.dumps({"level": "info", "message": LOG.strip()}),
        "server-1 | " + json.dumps({"message": LOG.replace(" ", "\N{NO-BREAK SPACE}")}),
    ],
)
def test_other_spacing_and_json_lines_read_like_the_plain_line(tmp_path, text, caplog):
    assert read(tmp_path, text) == read(tmp_path, LOG)
    assert not caplog.text


def test_statistics_that_cannot_be_read_are_named(tmp_path, caplog):
    text = f"{'x' * 9000}\n{LOG[:90]}\n{LOG}prompt eval time = 1 ms\neval time = fast\n"
    assert read(tmp_path, text)["requests"] == 1
    assert "in line 2, 5." in caplog.text


@pytest.mark.parametrize(
    ("ending", "speed"),
    [
        ("(  914.64 ms per token,     1.09 tokens per second)", 1.09),
        ("(  857.48 ms per token,     1.17 tokens per second)", 1.17),
        ("(… 1.09 tokens per second)", 1.09),
    ],
)
def test_llama_servers_first_token_counts_as_its_build_counts_it(tmp_path, ending, speed):
    row = read(tmp_path, f"eval time =   13719.61 ms /    16 tokens {ending}")
    assert round(row["tok_s"], 2) == speed
