"""The `mtplx` command."""

import io
import os
import sys
from typing import Any

import click

from mtplx import __version__
from mtplx.commands import (
    bench,
    cache,
    chat,
    doctor,
    forge,
    inspect,
    launch,
    logs,
    models,
    ps,
    pull,
    report,
    rm,
    run,
    serve,
    start,
    stop,
    tune,
)
from mtplx.log import log_for_command
from mtplx.machine import check_platform
from mtplx.types import MtplxError


class Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly
        except MemoryError as error:
            raise click.ClickException(
                "Out of memory. Lower --memory-budget, or choose a smaller model."
            ) from error
        except (MtplxError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="mtplx")
def main() -> None:
    """Faster local language models, with the same words."""
    check_platform()
    # transformers serves only as the tokenizer, and would remark that torch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    _prepare_stdout()
    log_for_command()


def _prepare_stdout() -> None:
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if isinstance(sys.stdout.buffer, io.FileIO):
        # Under PYTHONUNBUFFERED, Python drops the rest of a write that a signal cuts short.
        buffer = io.BufferedWriter(io.FileIO(sys.stdout.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(buffer, sys.stdout.encoding, line_buffering=True)
    sys.stdout.reconfigure(errors="replace")  # a model may write what the locale lacks


for command in (
    *(tune.tune, serve.serve, run.run, chat.chat, bench.bench, doctor.doctor, report.report),
    *(models.models, pull.pull, inspect.inspect, forge.forge),
    *(start.start, stop.stop, ps.ps, logs.logs),
    *(launch.launch, rm.rm, cache.cache),
):
    main.add_command(command)
