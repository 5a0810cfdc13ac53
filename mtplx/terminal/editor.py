"""Read one message: editing, history, completion of commands, and pastes of several lines."""

from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.styles import Style

from mtplx.terminal import slash

QUOTES = '"""'  # as in Ollama, these enclose a message of several lines
STYLE = {
    "prompt": "bold ansicyan",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:default reverse",
    "completion-menu.meta.completion": "bg:default fg:ansibrightblack",
    "completion-menu.meta.completion.current": "bg:default fg:default",
}


class _CommandCompleter(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        word = typed.rpartition(" ")[2]
        for choice, meaning in slash.choices_after(typed.removesuffix(word)).items():
            if typed.startswith("/") and choice.startswith(word.lower()):
                yield Completion(choice, -len(word), display_meta=meaning)


class Editor:
    def __init__(self, history: History) -> None:
        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(_enter)
        keys.add("escape", "enter")(_new_line)
        keys.add("tab", filter=~has_completions)(_tab)
        keys.add("c-c", filter=~is_searching)(_clear)
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", "> ")],
            multiline=True,
            prompt_continuation="  ",
            history=history,
            key_bindings=keys,
            completer=_CommandCompleter(),
            # This also keeps rows free for the menu, so it is on only while a command is typed.
            complete_while_typing=Condition(self._is_typing_command),
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            enable_suspend=True,
            style=Style.from_dict(STYLE),
        )

    def _is_typing_command(self) -> bool:
        return self._session.default_buffer.text.startswith("/")

    def read(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C at an empty prompt."""
        text = self._session.prompt()
        match text.rstrip().split(QUOTES):
            case ["", quoted, ""]:
                return "\n" + quoted  # so that it is never taken for a command
        return text


def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    is_inside_quotes = buffer.text.startswith(QUOTES) and buffer.text.count(QUOTES) == 1
    if is_inside_quotes or _is_inside_paste(event):
        _new_line(event)
    elif buffer.document.text_before_cursor.endswith("\\"):
        buffer.delete_before_cursor()
        _new_line(event)
    else:
        buffer.validate_and_handle()


def _is_inside_paste(event: KeyPressEvent) -> bool:
    """Most terminals mark a paste. In the others, more text has already come after this Enter."""
    waiting = event.key_processor.input_queue
    text = "".join(
        "\n" if press.key in (Keys.ControlM, Keys.ControlJ) else press.data
        for press in waiting
        if press.key in (Keys.ControlM, Keys.ControlJ) or not isinstance(press.key, Keys)
    ).strip()
    # Commands that were typed ahead stay apart.
    return bool(text) and not any(map(slash.is_command, (event.current_buffer.text, text)))


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _tab(event: KeyPressEvent) -> None:
    """Complete a command even if its menu is not yet open. In a message, a tab is text."""
    buffer = event.current_buffer
    if not buffer.text.startswith("/") or "\n" in buffer.text:
        buffer.insert_text("\t")
    elif first := next(_CommandCompleter().get_completions(buffer.document, CompleteEvent()), None):
        buffer.apply_completion(first)


def _clear(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset()
    else:
        event.app.exit(exception=KeyboardInterrupt)
