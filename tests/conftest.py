import functools
import os
import signal

import mlx.core as mx
import pytest

from mtplx.settings.schema import SETTINGS
from tests.support import templates, tiny
from tests.support.models import load

# Tests of exact equality need operations that round alike in a pass of any size. Metal's do not.
mx.set_default_device(mx.cpu)
# An M5 would otherwise run the Metal kernels' float32 references at lower precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tiny models gain nothing from threads, and the tests themselves run in parallel.
os.environ.setdefault("MTPLX_THREADS", "1")
for variable in (*(s.variable for s in SETTINGS.values()), "MTPLX_KERNELS", "MTPLX_API_KEY"):
    os.environ.pop(variable or "", None)


@pytest.fixture(autouse=True, scope="session")
def _no_user_config(tmp_path_factory):
    os.environ["MTPLX_CONFIG"] = str(tmp_path_factory.mktemp("none") / "config.toml")


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "config" / "config.toml"
    path.parent.mkdir()
    monkeypatch.setenv("MTPLX_CONFIG", str(path))
    return path


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Folders whose heads are often right and often wrong. Tests must not change them."""

    @functools.cache
    def make(family, dtype):
        folder = tmp_path_factory.mktemp(family)
        return tiny.write(folder, family, getattr(mx, dtype), agreeable=True)

    return lambda family="llama", dtype="float32": make(family, dtype)


@pytest.fixture(scope="session")
def llama(checkpoint):
    return load(checkpoint("llama"))


@pytest.fixture(scope="session")
def real():
    return load("smollm2-135m")


@pytest.fixture
def cli(config):
    from click.testing import CliRunner

    from mtplx.cli import main

    def invoke(*arguments, input=None, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny model behind each of `templates.ALL`."""
    return functools.cache(lambda name: templates.load(name, tmp_path_factory.mktemp("chat")))
