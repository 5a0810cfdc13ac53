"""What the user has typed in earlier chats, in a file that only its owner can read."""

import logging
from pathlib import Path

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from mtplx.background.storage import private_folder, private_opener

log = logging.getLogger(__name__)

# prompt_toolkit passes over lines that start with "#".
HEADER = b"# mtplx chat history, format 1\n"
MAX_ENTRY_LENGTH = 10_000  # characters; a longer paste is remembered only until the chat ends


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        if len(string) > MAX_ENTRY_LENGTH:
            return
        try:
            _prepare(Path(str(self.filename)))  # the user may have deleted it since
            super().store_string(string)
        except (OSError, ValueError) as error:
            log.warning("This message is not kept in the history: %s", error)


def _prepare(path: Path) -> None:
    with open(path, "a+b", opener=private_opener) as file:
        path.chmod(0o600)
        file.seek(0)
        first_line = file.readline()
        if not first_line:
            file.write(HEADER)
        elif first_line != HEADER:
            raise ValueError(f"{path} has a format that this mtplx does not know. Move it.")


def open_history(is_kept: bool) -> History:
    if not is_kept:
        return InMemoryHistory()
    try:
        path = private_folder("chat") / "history"
        _prepare(path)
    except (OSError, ValueError) as error:
        log.warning("The history is not kept: %s", error)
        return InMemoryHistory()
    return _PrivateHistory(path)
