"""`mtplx report`."""

import json

import pytest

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
