"""Repeatable settings for Hypothesis, and damaged copies of valid files."""

from hypothesis import settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@st.composite
def mangled(draw, text):
    """Some stretches of a sound file replaced."""
    junk = st.sampled_from(
        ["", "\n", "9" * 400, "1.2.3", "0", "-1", "[", '"', "\\ud800", "{}", "null"]
    )
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        text = (
            text[:start]
            + draw(junk | st.text(max_size=3))
            + text[start + draw(st.integers(0, 9)) :]
        )
    return text
