"""Run a client, or write the shell command that would."""

import os
import shlex
import signal
import sys
from typing import NoReturn

from mtplx.launch.client import Connection, Invocation

NO_KEY = "none"  # clients insist on a key, and a server without one accepts any
KEY_FROM_SHELL = '"${MTPLX_API_KEY:?must hold the API key of the server}"'


def run(
    program: str, invocation: Invocation, connection: Connection, api_key: str | None
) -> NoReturn:
    """Replace this process with the client, which so gets the terminal, signals and exit status."""
    variables = {name: value for name, value in os.environ.items() if name not in invocation.unset}
    variables |= invocation.variables | connection.proxy_bypass()
    variables[invocation.key_variable] = api_key or NO_KEY
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    sys.stderr.flush()
    os.execve(program, [program, *invocation.arguments], variables)


def shell_command(
    program: str, invocation: Invocation, connection: Connection, needs_key: bool
) -> str:
    """What `run` does, for a POSIX shell. The shell is left to supply the key."""
    variables = invocation.variables | connection.proxy_bypass()
    assignments = {name: shlex.quote(value) for name, value in variables.items()}
    assignments[invocation.key_variable] = KEY_FROM_SHELL if needs_key else NO_KEY
    # The assignments come before `env`, since other users can read its arguments.
    lines = [f"{name}={value}" for name, value in assignments.items()]
    if unset := sorted(set(invocation.unset) - assignments.keys()):
        lines.append(" ".join(["env", *(f"-u {shlex.quote(name)}" for name in unset)]))
    lines.append(shlex.join([program, *invocation.arguments]))
    return " \\\n".join(lines)
