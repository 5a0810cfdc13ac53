"""The terminal's mode while frames are drawn."""

import shlex
import sys

from tests.support.scripted import eventually
from tests.support.terminal import CTRL_C, ENTER, Terminal

# Fills the terminal's output queue, reports how much that took, and waits for Ctrl-C.
FILL_THE_QUEUE = """
import contextlib, os, pathlib, select, signal, sys, time
from mtplx.terminal.screen import drawing_mode

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
with contextlib.suppress(KeyboardInterrupt), drawing_mode():
    written = 0
    os.set_blocking(1, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            written += os.write(1, b"#" * 100)
    os.set_blocking(1, True)
    pathlib.Path(sys.argv[1], "written").write_text(str(written))
    while True:
        time.sleep(0.01)
has_keys = bool(select.select([0], [], [], 0)[0])
pathlib.Path(sys.argv[1], "has_keys").write_text(str(has_keys))
"""


def test_ctrl_c_on_a_slow_terminal_keeps_the_output_and_drops_the_keys_typed_ahead(tmp_path):
    def report(name):
        path = tmp_path / name
        return eventually(lambda: path.exists() and path.read_text())

    command = shlex.join([sys.executable, "-c", FILL_THE_QUEUE, str(tmp_path)])
    terminal = Terminal(shell=f"exec {command}")
    try:
        written = int(report("written"))
        terminal.press("typed ahead" + ENTER + CTRL_C)
        assert report("has_keys") == "False"
        assert terminal.finish().replace("\n", "") == "#" * written
    finally:
        terminal.close()
