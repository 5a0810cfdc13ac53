"""The rotating log, and `mtplx logs`."""

import contextlib
import json

import pytest

from mtplx.background import logs
from mtplx.background.logs import LogReader, append, log_file
from mtplx.commands import logs as command


@pytest.fixture(autouse=True)
def _ten_lines_to_a_file(monkeypatch):
    monkeypatch.setattr(logs, "MAX_FILE_BYTES", 40)


def write(numbers):
    for number in numbers:
        append(8000, b"%03d\n" % number)


def numbers_in(text):
    return list(map(int, text.split()))


def test_the_log_is_bounded_and_is_read_across_its_files(cli):
    write(range(95))
    sizes = {path.name: path.stat().st_size for path in log_file(8000).parent.glob("8000.*")}
    assert sizes == {"8000.log": 20, "8000.log.1": 40, "8000.log.2": 40}
    assert numbers_in(cli("logs", "-n", "all").stdout) == list(range(70, 95))
    assert numbers_in(cli("logs", "-n", 7).stdout) == list(range(88, 95))
    assert cli("logs", "-n", 0).stdout == ""


@pytest.mark.parametrize("end", [6, 15, 29])
def test_a_reader_loses_no_line_to_rotation(end):
    write(range(5))
    with contextlib.closing(LogReader(8000)) as reader:
        write(range(5, end))
        assert list(map(int, reader.new_lines())) == list(range(5, end))
        assert reader.new_lines() == []


def test_follow_shows_new_lines_until_ctrl_c(cli, monkeypatch):
    write(range(3))
    batches = [range(3, 12), range(12, 14)]

    def sleep(seconds):
        if not batches:
            raise KeyboardInterrupt
        write(batches.pop(0))

    monkeypatch.setattr(command.time, "sleep", sleep)
    assert numbers_in(cli("logs", "-f", "-n", 1).stdout) == list(range(2, 14))


def test_json_gives_an_object_for_each_line(cli):
    append(8000, b'{"message": "a", "level": "info"}\n[1]\n')
    entries = list(map(json.loads, cli("logs", "--json").stdout.splitlines()))
    assert entries == [{"message": "a", "level": "info"}, {"message": "[1]"}]


def test_mistakes(cli):
    assert "There is no log yet" in cli("logs", code=1).stderr
    assert "no log for port 9" in cli("logs", "--port", 9, code=1).stderr
    assert "-n must be a whole number" in cli("logs", "-n", -1, code=1).stderr
    assert "--port must be a whole number" in cli("stop", "--port", "x", code=1).stderr
