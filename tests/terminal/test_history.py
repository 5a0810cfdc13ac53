"""A history that cannot be kept does not stop the chat."""

import pytest

from mtplx.paths import state_folder
from mtplx.terminal.history import MAX_ENTRY_LENGTH, open_history


def test_a_long_paste_is_not_stored(config):
    history = open_history(is_kept=True)
    for text in ("short", "x" * (MAX_ENTRY_LENGTH + 1)):
        history.append_string(text)
    assert list(open_history(is_kept=True).load_history_strings()) == ["short"]


@pytest.mark.parametrize("name", ["chat", "chat/history"])
def test_a_file_that_is_in_the_way_is_left_as_it_is(config, caplog, name):
    path, text = state_folder() / name, "# mtplx chat history, format 2\n"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    history = open_history(is_kept=True)
    history.append_string("hello")
    assert history.get_strings() == ["hello"] and path.read_text() == text
    assert "The history is not kept" in caplog.text
