"""Stop strings, under any input."""

from hypothesis import given
from hypothesis import strategies as st

from mtplx.engine.output.text import StopStrings
from tests.support.fuzzing import seeded


@seeded
@given(st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc")))
def test_a_reply_stops_at_the_first_stop_string_however_it_is_cut(stops, pieces):
    def run(pieces):
        matcher, sent = StopStrings(stops), ""
        for piece in pieces:
            sent += matcher.add(piece)
            if matcher.matched:
                return sent, matcher.matched
        return sent + matcher.flush(), None

    whole = "".join(pieces)
    text, matched = run(pieces)
    assert (text, matched) == run(whole) == run([whole])
    assert whole.startswith(text + (matched or "")) and (matched or text == whole)
    assert not any(stop in (text + matched)[:-1] if matched else stop in text for stop in stops)
