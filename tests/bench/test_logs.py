"""The log parser behind `mtplx report`, under any input."""

import contextlib
import json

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
