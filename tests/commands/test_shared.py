"""What commands share: the model by position."""

import pytest

from mtplx import background
from mtplx.types import ModelError

COMMANDS = ["serve --port 0", "tune", "doctor", "bench", "forge --out pack", "pull", "inspect"]


@pytest.fixture
def started(monkeypatch):
    """The arguments of each server that `start` would have started."""
    servers = []

    def refuse(spec):
        servers.append(spec.arguments)
        raise ModelError("Not started.")

    monkeypatch.setattr(background, "start_server", refuse)
    return servers


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("names", ["nothing", "nothing --model nothing"])
def test_the_model_is_taken_by_position(cli, monkeypatch, command, names):
    monkeypatch.setenv("MTPLX_MODEL", "overridden")
    assert "'nothing'" in cli(*command.split(), *names.split(), code=1).output


@pytest.mark.parametrize("command", [*COMMANDS, "start"])
def test_two_different_names_are_refused(cli, command):
    message = cli(*command.split(), "one", "--model", "other", code=1).stderr
    assert "names one, and --model names other" in message


def test_start_passes_on_several_names_in_order(cli, started):
    cli("start", "smollm2-360m", "--port", 0, "smollm2-135m", code=1)
    assert started == [["--model=smollm2-360m", "--model=smollm2-135m"]]
