"""Markdown that streams onto a small screen ends as it would if it were drawn at once."""

import io

import pytest
from rich.console import Console

from mtplx.terminal.layout import MarkdownLayout, ReasoningLayout
from mtplx.terminal.screen import Screen
from tests.support.terminal import Emulator

TABLE = "| n | word |\n|--:|---|\n" + "".join(f"| {n} | {'w' * 5 * n} |\n" for n in range(9))
DOCUMENTS = {
    "paragraph": "A **" + "very " * 50 + "bold** claim.\n\n\nTitle\n=====\nText\n\n---\n> quote\n",
    "lists": "Steps:\n8. a\n9. b\n   - c\n\n10. d\n    ```sh\n    ls\n    ```\n\nDone\n- e\n- f",
    "code": "Run:\n```py\n\n" + "x = 1\n\n" * 5 + "\t" + "y" * 50 + "\n```\nOr\n~~~\n```\nopen",
    "table": f"Sizes\n{TABLE}\nThe end",
    "wide": "日本語のテキスト" * 20 + "\n\n    indented\n\n    code\n",
}


def shown(text, step=None, layout=MarkdownLayout, columns=40, rows=6):
    """The emulator after `text` has streamed onto it, `step` characters to a frame."""
    file = io.StringIO()
    console = Console(file=file, width=columns, height=rows, force_terminal=True)
    screen, growing, step = Screen(console), layout(console), step or len(text)
    for start in range(0, len(text), step):
        growing.add(text[start : start + step])
        screen.draw(growing.frame(has_ended=False))
    screen.draw(growing.frame(has_ended=True))
    emulator = Emulator(columns, rows)
    emulator.feed(file.getvalue().replace("\n", "\r\n"))
    return emulator


@pytest.mark.parametrize("name", DOCUMENTS)
def test_no_row_is_lost_or_repeated(name):
    at_once = shown(DOCUMENTS[name], rows=100).text
    assert at_once.count("\n") >= 6
    for step in (1, 7) if name in ("lists", "code") else (7,):
        assert shown(DOCUMENTS[name], step).text == at_once


def test_reasoning_is_shown_as_it_was_written():
    text = "".join(f"{n}. *so*\n\n" for n in range(6))
    assert shown(text, 1, ReasoningLayout).text == text.strip()


def test_a_row_that_has_not_changed_is_not_drawn_again():
    assert shown("first\n" + "word " * 20, 5).output.count("first") == 1


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Vec<T> and <b>x</b>\n\n<div>\ny\n</div>", None),
        ("Roses are red\nViolets are blue", None),
        ("def add(a, b):\n    return a + b", None),
        ("2*3*4 and 2**3 + 4**5", None),
        ("[bold]a[/bold] :smile: [/nothing]", None),
        ("42.", None),
        ("#", None),
        ("```py print(1)\n```", None),
        ("[1]: http://a.example", None),
        (">" * 30 + " deep", None),
        ("```py\nif a:\n\n    b\n```", None),
        ("[a](http://b.example) ![c](d.png)", "a (http://b.example) !c (d.png)"),
        ("<http://a/%1B>&#27;", "http://a/� (http://a/%1B)�"),
        ("1. *a*\n2. `b`\n\n3. c", "1. a\n2. b\n\n3. c"),
    ],
)
def test_model_output_stays_text(written, expected):
    assert shown(written).text == (expected or written)


def test_a_long_code_block_keeps_its_lines_and_its_colours():
    text = "```py\n" + 'def f():\n    """a\n\n    b"""\n\n' * 20 + "```"
    streamed, at_once = (shown(text, step, rows=110) for step in (150, None))
    assert streamed.text == text
    colours = [[each.buffer[y][4].fg for y in range(100)] for each in (streamed, at_once)]
    assert colours[0] == colours[1] and len(set(colours[0])) > 1


def test_a_table_cuts_no_word_short():
    assert shown(TABLE).text.count("w") == TABLE.count("w")
