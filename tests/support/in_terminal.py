"""Run a function in this process, with a pseudo-terminal as its standard streams."""

import os
import pty
import sys
import termios
from concurrent.futures import ThreadPoolExecutor

import pytest

END = b"<end of the output>"


def in_terminal(function, typed="", stdin=None):
    """Returns what the terminal showed. `stdin` is a file to use in place of the keyboard.

    Ctrl-D follows `typed`, so that a further question cannot hang the test.
    """
    controller, device = pty.openpty()
    modes = termios.tcgetattr(device)
    modes[3] &= ~termios.ECHO
    termios.tcsetattr(device, termios.TCSANOW, modes)
    os.write(controller, f"{typed}\x04\x04".encode())
    with (
        open(controller, "rb", buffering=0) as display,
        open(device, "w") as screen,
        open(device, closefd=False) as keyboard,
        ThreadPoolExecutor(1) as threads,
        pytest.MonkeyPatch.context() as patches,
    ):
        shown = threads.submit(_read_to_end, display)
        for name, stream in {
            "stdin": stdin or keyboard,
            "stdout": screen,
            "stderr": screen,
        }.items():
            patches.setattr(sys, name, stream)
        try:
            function()
        finally:
            print(END.decode(), file=screen, flush=True)
        return shown.result().decode().replace("\r\n", "\n")


def _read_to_end(display):
    data = b""
    while END not in data:
        data += display.read(65536)
    return data.partition(END)[0]
