"""Only `Sequence` writes its own fields."""

import ast
import re
import sys
from pathlib import Path

import pytest

import mtplx
from mtplx.engine.request import Request
from mtplx.engine.sequence import Sequence
from mtplx.types import Options
from tests.support.conversations import words
from tests.support.scenarios import Client, play

FIELDS = set(vars(Sequence(Request((1,), Options(), 2, 0, frozenset()))))
MUTATORS = ("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse")
SEQUENCE_NAME = re.compile(r"(^s|sequence|sequences\[.*\])$")


def writes_in(source):
    """The lines that write a field of something that is named as a sequence."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        is_store = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if isinstance(node, ast.Attribute) and node.attr in MUTATORS:
            written = node.value
        elif is_store:
            written = node.value if isinstance(node, ast.Subscript) else node
        else:
            continue
        is_field = isinstance(written, ast.Attribute) and written.attr in FIELDS
        if is_field and SEQUENCE_NAME.search(ast.unparse(written.value)):
            lines.append(node.lineno)
    return lines


def test_no_source_file_writes_a_sequences_fields():
    paths = list(Path(mtplx.__file__).parent.rglob("*.py"))
    assert len(paths) > 100
    assert [(path, line) for path in paths for line in writes_in(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "planted",
    [
        "sequence.status = 1",
        "job.sequence.num_computed += 1",
        "a, sequences[0].cache = b",
        "s.tokens[-1] = 1",
        "del self._sequence.tokens[3:]",
        "each.sequence.snapshot_positions.pop(0)",
    ],
)
def test_a_planted_write_is_found_in_the_source(planted):
    assert writes_in(planted) == [1]


@pytest.fixture
def writers(monkeypatch):
    """The functions that write a sequence's fields, by whatever name they know it."""
    found = set()

    def noting(method):
        def noted(*arguments):
            found.add(sys._getframe(1).f_code.co_qualname)
            return method(*arguments)

        return noted

    names = (*MUTATORS, "__setitem__", "__delitem__", "__iadd__", "__imul__")
    watched_list = type("WatchedList", (list,), {n: noting(getattr(list, n)) for n in names})

    def assign(sequence, name, value):
        object.__setattr__(sequence, name, watched_list(value) if type(value) is list else value)

    monkeypatch.setattr(Sequence, "__setattr__", noting(assign))
    return found


def test_nothing_else_writes_a_sequence_while_the_engine_runs(stock, writers):
    options = {"max_tokens": 8, "ignore_eos": True, "presence_penalty": 1}
    clients = [
        Client(list(words(9, 11).encode()), options | {"depth": depth}) for depth in (0, None)
    ]
    (first, _) = play(stock(), clients, engine=stock().engine, preempt=True)
    assert {writer.partition(".")[0] for writer in writers} == {"Sequence"}
    writers.clear()
    alias = first.job.sequence.tokens
    alias.append(1)
    assert writers == {test_nothing_else_writes_a_sequence_while_the_engine_runs.__name__}
