import html
import re

import pytest

from mtplx.server.page import markdown
from mtplx.server.page.markdown import render


def text_of(rendered):
    return html.unescape(re.sub("<[^>]*>", "", rendered)).strip()


@pytest.mark.parametrize(
    "text",
    [
        "<script>go()</script>",
        '<div class="notice"><button id="send">Send</button></div>',
        "<!-- hidden -->",
        "[a](javascript:go())",
        "[a](JaVaScRiPt:go())",
        "[a](data:text/html,x)",
        "[a](//example.com)",
        "[a](#race)",
        "[a](http)",
        "![a](/stats)",
        "<javascript:go()>",
        "[1]: https://example.com",
    ],
)
def test_markup_and_other_kinds_of_link_stay_text(text):
    assert render(text) == f'<p data-line="0">{html.escape(text, quote=False)}</p>\n'


def test_an_image_becomes_a_link_that_opens_apart():
    rendered = render("![a](https://example.com/a.png)")
    assert re.findall(r"<(\w+)", rendered) == ["p", "a"]
    assert 'target="_blank"' in rendered and 'rel="noopener noreferrer"' in rendered


def test_the_sanitiser_holds_without_the_parser(monkeypatch):
    monkeypatch.setitem(markdown._PARSER.options, "html", True)
    rendered = render('a <img src=x><button>b</button><em onclick="go()" class="notice">c</em>')
    assert rendered == '<p data-line="0">a b<em>c</em></p>\n'


@pytest.mark.parametrize("language", sorted(markdown.LANGUAGES))
def test_highlighting_keeps_the_code(language):
    code = '\n\tif a < b: "&amp;"\n\nend'
    rendered = render(f"```{language.upper()} title\n{code}\n```")
    assert html.unescape(re.sub("<[^>]*>", "", rendered)) == code
    assert 'data-language="Code"' not in rendered


@pytest.mark.parametrize(
    ("info", "code"),
    [('"><b>Send', "<b>"), ("python", "x = 1;" * 60), ("python", "x = 1\n" * 2500 + "x")],
    ids=["unknown language", "long line", "long block"],
)
def test_other_code_is_left_plain(info, code):
    rendered = render(f"```{info}\n{code}")
    assert re.findall(r"<(\w+)", rendered) == ["pre", "code"]
    assert text_of(rendered) == code and "Send" not in rendered


@pytest.mark.parametrize("marker", ["> ", "- ", "> 1. "])
def test_deep_nesting_loses_no_text(marker):
    for depth in range(markdown.MAX_NESTING + 2):
        assert text_of(render(marker * depth + "deep")).endswith("deep")


def test_tables_lists_and_line_ends():
    rendered = render("3. a\r\nb\r\n\r\n|x|\r\n|-:|\r\n|1|")
    assert 'start="3"' in rendered and "a<br>" in rendered
    assert '<td data-align="right">1</td>' in rendered
