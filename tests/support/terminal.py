"""A terminal for tests: pyte emulates its screen, and pexpect runs a command in it."""

import os
import sys
import time

import pexpect
import pyte

from tests.support.processes import cpu_environment

ENTER, UP, CTRL_C, CTRL_D = "\r", "\x1b[A", "\x03", "\x04"
DIM = "\x1b[2m"
STYLE_VARIABLES = ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")


def pasted(text):
    """What a terminal sends for a paste."""
    return "\x1b[200~" + text.replace("\n", ENTER) + "\x1b[201~"


class Emulator(pyte.Screen):
    """A screen that keeps the rows that scroll off its top."""

    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.scrolled, self.output, self._stream = [], "", pyte.Stream(self)

    def feed(self, text):
        self.output += text
        self._stream.feed(text)

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrolled.append(self._row(0))
        super().index()

    def _row(self, y):
        return "".join(self.buffer[y][x].data for x in range(self.columns)).rstrip()

    @property
    def text(self):
        return "\n".join([*self.scrolled, *map(self._row, range(self.lines))]).rstrip()


class Terminal:
    """Runs `mtplx ARGUMENTS`. With `shell`, it runs that line, in which "$@" is the command."""

    def __init__(self, *arguments, shell=None, columns=100, rows=24, **variables):
        command = [sys.executable, "-m", "mtplx", *map(str, arguments)]
        if shell:
            command = ["sh", "-c", shell, "sh", *command]
        environment = {k: v for k, v in cpu_environment().items() if k not in STYLE_VARIABLES}
        environment |= {"TERM": "xterm-256color", "PYTHONUTF8": "1", **variables}
        self.process = pexpect.spawn(
            command[0], command[1:], env=environment, encoding="utf-8", dimensions=(rows, columns)
        )
        self.process.delaybeforesend = None
        self.process.ptyproc.delayafterclose = 0
        self.screen = Emulator(columns, rows)
        self.screen.write_process_input = self.press  # it answers where the cursor is

    def press(self, keys):
        os.write(self.process.child_fd, keys.encode())

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.screen.text
            assert self._read() or condition(), self.screen.text

    def wait_for(self, text):
        self.wait_until(lambda: text in self.screen.text)

    def wait_for_prompt(self, after=""):
        """Wait for an empty prompt below the text `after`. Returns what has come between them."""
        self.wait_until(lambda: self.screen.text[len(after) :].endswith("\n>"))
        return self.screen.text[len(after) : -1].strip()

    def send(self, keys):
        """Type at the prompt, and press Enter. Returns all that is shown before the next prompt."""
        self.wait_for_prompt()
        before = self.screen.text
        self.press(keys + ENTER)
        return self.wait_for_prompt(before)

    def finish(self, code=0):
        """Wait for the command to end. Returns all that it has shown."""
        self.wait_until(self.process.eof)
        assert self.process.wait() == code, self.screen.text
        return self.screen.text

    def _read(self):
        try:
            self.screen.feed(self.process.read_nonblocking(2**16, timeout=1))
        except pexpect.TIMEOUT:
            pass
        except pexpect.EOF:
            return False
        return True

    def close(self):
        if self.process.isalive():
            self.process.terminate(force=True)
        self.process.close()
