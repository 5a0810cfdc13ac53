"""Replies for `run` and `chat` from a model that is loaded in this process."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mtplx.background.messages import Changes, ModelInfo, ReplyRequest
from mtplx.commands import shared
from mtplx.settings.precedence import merge
from mtplx.settings.schema import GenerationSettings
from mtplx.terminal.interrupts import interrupt_deferred
from mtplx.terminal.source import Pieces
from mtplx.types import Options

if TYPE_CHECKING:
    from mtplx.engine.job import Job


class LocalSource:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._model, self._summary = shared.load(given, advise=False), ""
        self.name, self.info = self._model.name, self.check(())

    def check(self, changes: Changes) -> ModelInfo:
        return ModelInfo.of(self._model, self._options(changes))

    def stream(self, request: ReplyRequest) -> Pieces:
        options = self._options(request.changes)
        job = self._model.job_for(
            request.prompt,
            options,
            raw=request.raw,
            system=request.system,
            reasoning_effort=request.reasoning_effort,
        )
        yield from self._run(job)
        assert job.output.result
        self._summary = self._model.summary(job.output.result, options)

    def summary(self) -> str:
        return self._summary

    def _options(self, changes: Changes) -> Options:
        settings = merge(GenerationSettings, self._model.settings, *changes)
        return self._model.load_config.options_alone(settings, self._model.profile)

    def _run(self, job: "Job") -> Pieces:
        """Ctrl-C stops the job between two rounds, as a server would. Its KV cache is then sound
        and goes to the prefix cache, so the next turn does not prefill the conversation again."""
        from mtplx.engine.scheduling.batcher import Batcher

        batcher, is_in_round = Batcher(self._model.engine), False
        batcher.add(job)
        try:
            while not batcher.is_idle:
                with interrupt_deferred():
                    is_in_round = True
                    updates = batcher.step()
                    is_in_round = False
                for _, event in updates:
                    if isinstance(event, Exception):
                        raise event
                    yield event
        finally:
            if not (is_in_round or batcher.is_idle):
                job.is_cancelled = True
                batcher.drain()
                batcher.release_ended()
            batcher.close()
