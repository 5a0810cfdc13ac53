"""The `mtplx chat` command."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mtplx.commands import shared
from mtplx.commands.reply_options import make_printer, reply_options
from mtplx.terminal.text import is_interactive

if TYPE_CHECKING:
    from mtplx.terminal.printer import Printer

log = logging.getLogger(__name__)


@shared.command(*shared.MODEL_SETTINGS)
@reply_options
@shared.model_argument
@shared.on_rank_zero
def chat(
    system: str | None,
    plain: bool,
    quiet: bool,
    verbose: bool,
    history: bool,
    local: bool,
    **given: Any,
) -> None:
    """Talk in the terminal. /help lists the commands, and Ctrl-C stops a reply."""
    start_chat(given, make_printer(plain, quiet, verbose), system, local, history)


def start_chat(
    given: Mapping[str, Any],
    printer: "Printer",
    system: str | None,
    local: bool,
    keeps_history: bool,
) -> None:
    from mtplx.commands.replies import open_source
    from mtplx.terminal.conversation import Conversation
    from mtplx.terminal.session import Session

    source = open_source(given, local, is_conversation=True)
    session = Session(source, printer, Conversation(system))
    if is_interactive():
        from mtplx.terminal import interactive

        log.info("Chatting with %s. /help lists the commands; /bye leaves.", source.name)
        interactive.talk(session, keeps_history)
    else:
        from mtplx.terminal import line_by_line

        log.info("%s. /clear starts again; /exit leaves.", source.name)
        line_by_line.talk(session)
