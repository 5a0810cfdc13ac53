"""Run a coding agent against the server. Each client is one file and one line in `CLIENTS`."""

from mtplx.launch.aider import AIDER
from mtplx.launch.claude import CLAUDE_CODE
from mtplx.launch.client import Client
from mtplx.launch.codex import CODEX
from mtplx.launch.opencode import OPENCODE

# By the name of each client's program.
CLIENTS: dict[str, Client] = {
    "claude": CLAUDE_CODE,
    "codex": CODEX,
    "opencode": OPENCODE,
    "aider": AIDER,
}
