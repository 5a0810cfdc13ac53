"""Ctrl-C in the middle of a frame."""

import select
import shlex
import sys
import time

import pytest

from tests.support.terminal import CTRL_C, ENTER, Terminal

FRAME_SIZE = 200_000  # more than a terminal's output queue holds
DRAW_UNTIL_CTRL_C = f"""
import contextlib, select, signal, sys, time
from mtplx.cli import main
from mtplx.terminal.interrupts import interrupt_deferred
from mtplx.terminal.screen import drawing_mode

main.callback()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
with contextlib.suppress(KeyboardInterrupt), drawing_mode():
    with interrupt_deferred():
        print("#" * {FRAME_SIZE}, end="", flush=True)
    while True:
        time.sleep(0.01)
print("keys" if select.select([0], [], [], 0)[0] else "no keys", end="")
"""


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_the_frame_arrives_whole_and_keys_typed_ahead_are_dropped(unbuffered):
    command = shlex.join([sys.executable, "-c", DRAW_UNTIL_CTRL_C])
    terminal = Terminal(shell=f"exec {command}", PYTHONUNBUFFERED=unbuffered)
    try:
        assert select.select([terminal.process.child_fd], [], [], 60)[0]
        time.sleep(0.1)  # nothing is read meanwhile, so the queue fills
        terminal.press("typed ahead" + ENTER + CTRL_C)
        shown = terminal.process.read()
    finally:
        terminal.close()
    assert (shown.count("#"), shown.replace("#", "")) == (FRAME_SIZE, "no keys")
