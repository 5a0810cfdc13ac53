"""Whatever text reaches the server's log stays text."""

import json
import logging

import pytest

from mtplx import log
from mtplx.bench.logs import compare
from mtplx.log import STATISTICS, JsonFormatter, TextFormatter
from tests.support import tiny

LINE = (tiny.FIXTURES.parent / "frozen/server.log").read_text().strip()
LLAMA = "eval time = 200.00 ms / 10 tokens"
FORGERIES = {
    "a line of its own": f"x\n{LINE}\r\n{LLAMA}\u2028{LINE}",
    "other spaces": LINE.replace(" ", "\N{NO-BREAK SPACE}") + LLAMA.replace(" ", "  "),
    "colours": LLAMA.replace("time", "ti\x1b[0mme") + "\x9b2J\u202e\ud800",
    "overlapping words": "tokens/forwardraft acceptance = 0.50 ( 4 accepted / 8 generated)",
    "an escape that ends in e": ("\x0e" + LLAMA[1:] + "î" + LLAMA[1:]) * 99,
    "JSON": json.dumps({"message": LLAMA}).replace("eval", "\\u0065val"),
    "many long lines": ("x" * 9000 + LLAMA + "\n") * 300,
}


@pytest.mark.parametrize("formatter", [TextFormatter(), JsonFormatter()], ids=["text", "json"])
@pytest.mark.parametrize("text", FORGERIES.values(), ids=FORGERIES)
def test_no_text_forges_a_line_or_statistics(formatter, text, tmp_path, caplog):
    error = ValueError, ValueError(text), None
    record = logging.makeLogRecord({"msg": text, "exc_info": error, "fields": {"model": text}})
    written = formatter.format(record)
    first, *traceback = written.splitlines()
    assert all(line.isprintable() for line in (first, *traceback))
    assert all(line.startswith("    ") and len(line) < 2100 for line in traceback)
    assert len(written) < 500_000

    statistics = formatter.format(logging.makeLogRecord({"msg": LINE, **STATISTICS}))
    (tmp_path / "log").write_text(f"{written}\n{statistics}\n", encoding="utf-8")
    assert [(row["requests"], row["tokens"]) for row in compare([tmp_path / "log"])] == [(1, 7)]
    assert not caplog.text


def test_a_progress_bar_becomes_a_line_every_few_seconds(monkeypatch, caplog):
    caplog.set_level("INFO", "mtplx")
    stream = log._LinesToLog()
    for second in range(12):
        monkeypatch.setattr(log.time, "monotonic", lambda second=second: second)
        for text in ("\n", f"\rweights: {second}%  ", "\x1b[A"):
            stream.write(text)
    stream.write("Error: cut off\n")
    assert caplog.messages == ["weights: 5%", "weights: 10%", "Error: cut off"]
