"""Where the page and the terminal both depart from standard Markdown."""

from markdown_it.rules_inline import StateInline, newline


def newline_with_indent(state: StateInline, silent: bool) -> bool:
    """Small models often write code without a fence, so a paragraph's lines keep their indents."""
    start = state.pos
    is_newline = newline(state, silent)
    if is_newline and not silent:
        state.pending += state.src[start + 1 : state.pos]
    return is_newline
