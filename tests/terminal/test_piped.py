"""Standard input beside a prompt."""

import os
import socket
import sys
import threading

import pytest

from mtplx.terminal import piped
from mtplx.types import ConfigError


@pytest.fixture
def pipe(monkeypatch, caplog):
    """The writing end of standard input."""
    caplog.set_level("INFO", "mtplx")
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as producer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield producer


def test_a_silent_pipe_is_given_up_with_a_warning(pipe, monkeypatch, caplog):
    monkeypatch.setattr(piped, "NOTICE_SECONDS", 0.01)
    monkeypatch.setattr(piped, "WAIT_SECONDS", 0.02)
    assert piped.PipedInput().is_silent() and piped.PipedInput().read() == ""
    assert caplog.records[-1].levelname == "WARNING" and "--stdin waits" in caplog.text


def test_text_that_has_begun_is_read_to_its_end(pipe, monkeypatch, caplog):
    monkeypatch.setattr(piped, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(piped, "WAIT_SECONDS", 0)
    os.set_blocking(sys.stdin.fileno(), False)  # as Node.js may leave it
    pipe.write("\ufeffa\r\né".encode()[:-1])
    threading.Timer(0.05, lambda: (pipe.write("é".encode()[-1:]), pipe.close())).start()
    assert piped.PipedInput().read() == "a\né"


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_person_is_told_of_an_empty_pipe(pipe, monkeypatch, caplog, is_watched):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_watched)
    pipe.close()
    assert piped.PipedInput().read() == "" and ("is empty" in caplog.text) == is_watched


def test_a_socket_is_read_like_a_pipe(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as stdin:
        with theirs:
            theirs.sendall(b"note")
        monkeypatch.setattr(sys, "stdin", stdin)
        assert piped.PipedInput().read() == "note"


@pytest.mark.parametrize(("data", "cause"), [(b"\x89PNG", "not UTF-8"), (b"a\0", "zero byte")])
def test_binary_input_is_refused(pipe, data, cause):
    pipe.write(data)
    pipe.close()
    with pytest.raises(ConfigError, match=f"{cause}.*--no-stdin"):
        piped.PipedInput().read()


def test_an_endless_pipe_is_refused_at_the_limit(pipe, monkeypatch):
    pipe.write(b"y")
    monkeypatch.setattr(piped.os, "read", lambda descriptor, size: b"y" * size)
    with pytest.raises(ConfigError, match="over the limit of 16 MiB"):
        piped.PipedInput().read()


def test_a_file_is_read_and_a_device_or_a_closed_input_is_not(tmp_path, monkeypatch):
    (tmp_path / "note").write_text("note")
    cases = (tmp_path / "note", "r", "note"), ("/dev/zero", "r", ""), (tmp_path / "log", "w", "")
    for path, mode, expected in cases:
        with open(path, mode) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            assert piped.PipedInput().read() == expected
    monkeypatch.setattr(sys, "stdin", None)
    assert piped.PipedInput().read() == ""


def test_a_cluster_warns_of_text_that_it_does_not_read(pipe, caplog):
    from mtplx.commands.run import _prompt_for_cluster

    assert _prompt_for_cluster("Why?", None) == "Why?" and not caplog.text
    pipe.write(b"note")
    assert _prompt_for_cluster("Why?", None) == "Why?" and "is not read" in caplog.text
