"""The chat with a person at a terminal."""

import click

from mtplx.terminal import slash
from mtplx.terminal.dumb_editor import read_message
from mtplx.terminal.editor import Editor
from mtplx.terminal.history import open_history
from mtplx.terminal.session import Session
from mtplx.terminal.text import can_draw, note
from mtplx.types import MtplxError


def talk(session: Session, keeps_history: bool) -> None:
    read = Editor(open_history(keeps_history)).read if can_draw() else read_message
    while not session.has_ended:
        try:
            click.echo()
            _respond(session, read())
        except EOFError:
            return
        except KeyboardInterrupt:
            note("Ctrl-D or /bye leaves.", dim=True)
        except MtplxError as error:
            note(str(error))


def _respond(session: Session, text: str) -> None:
    if not text.strip() or slash.run_if_command(session, text):
        return
    # The first of several lines keeps its indentation, which may be part of code.
    text = text.lstrip("\n").rstrip()
    session.ask(text if "\n" in text else text.lstrip())
