"""Generate training data: the model's answers to prompts, with its hidden states."""

import itertools
import math
import time
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mtplx.engine.job import Job
from mtplx.engine.round.batch import StepOutput
from mtplx.engine.round.engine import Engine
from mtplx.engine.scheduling.batcher import Batcher, raise_failures
from mtplx.engine.scheduling.scheduler import Scheduler, default_chunk_tokens
from mtplx.engine.sequence import Sequence
from mtplx.forge.prompts import Prompts
from mtplx.kernels.interface import to_numpy
from mtplx.model import Model
from mtplx.training.examples import Example, stack_states
from mtplx.training.teacher import Teacher
from mtplx.types import Options, Sampling

ANSWER_TOKENS = 256
MIN_BATCH, MAX_BATCH = 4, 64
ANSWER_SECONDS = 60  # the target time for a batch, since an interrupt loses unfinished answers
MIN_BATCHES = 4  # in a budget of tokens, since the answers in progress at its end are discarded
PREFILL_PROBE_TOKENS = 64
# Low temperatures resemble greedy text; higher ones cover more of the language.
TEMPERATURES = (0.1, 0.4, 0.7)


@dataclass
class _Answer:
    job: Job
    held_out: bool
    states: list[mx.array] = field(default_factory=list)  # each [rows, 1 + aux layers, width]


class DataGenerator:
    """Answers numbered prompts in a batch, and returns the answers in the order of their numbers.

    So what a job has stored is always its first answers, however fast the machine was.
    """

    def __init__(
        self, model: Model, layers: tuple[int, ...], prompts: Prompts, first: int, wanted: float
    ) -> None:
        """Begin at prompt number `first`, and record the outputs of `layers` as auxiliary states.

        `wanted` is the number of tokens still to generate, and is infinite in a timed job.
        """
        target = Teacher.of(model.loaded).target
        self._model, self._answers = model, dict[Sequence, _Answer]()
        self._prompts, self.num_started = prompts, first
        self.tok_s = self._measure_prefill(min(PREFILL_PROBE_TOKENS, model.context_window - 1))
        self.token_bytes = 2 * target.args.hidden_size * (1 + len(layers))
        batch_tokens = wanted / MIN_BATCHES if wanted < math.inf else self.tok_s * ANSWER_SECONDS
        batch_size = min(MAX_BATCH, max(MIN_BATCH, batch_tokens // ANSWER_TOKENS))
        self._batcher = Batcher(
            Engine(model.loaded, model.new_policy(), hidden_layers=layers),
            Scheduler(default_chunk_tokens(model.platform), int(batch_size), model.budget),
            on_step=self._record,
        )

    def _measure_prefill(self, tokens: int) -> float:
        """Prefill speed in tokens per second, an upper bound on that of batched decoding."""
        for _ in range(2):
            started = time.perf_counter()
            self._model.generate_afresh([0] * tokens, Options(max_tokens=1))
        return tokens / (time.perf_counter() - started)

    def _add_prompt(self) -> None:
        number, self.num_started = self.num_started, self.num_started + 1
        prompt, held_out = self._prompts(number)
        temperature = 0 if held_out else TEMPERATURES[number % len(TEMPERATURES)]
        sampling = Sampling(temperature=temperature, top_k=20, seed=number)
        options = Options(sampling=sampling, max_tokens=ANSWER_TOKENS)
        job = self._model.new_job(prompt, options)
        self._answers[job.sequence] = _Answer(job, held_out)
        self._batcher.add(job)

    def _record(self, output: StepOutput) -> None:
        if hidden := output.hidden:
            answer = self._answers[output.sequence]
            if output.sequence.num_computed == len(hidden.final):
                answer.states.clear()  # after a preemption, everything is computed again
            answer.states.append(stack_states(hidden))
            self._model.platform.device.dispatch(answer.states[-1:])

    @property
    def num_returned(self) -> int:
        """The number of the first prompt that has been neither returned nor dropped."""
        return self.num_started - len(self._answers)

    def step(self) -> list[Example]:
        """Run one round, and return the finished answers that no unfinished one precedes."""
        # One prompt at a time, so that the answers do not all end together.
        if not self._batcher.waiting and all(s.is_decoding for s in self._batcher.running):
            self._add_prompt()
        raise_failures(self._batcher.step())
        ended = itertools.takewhile(lambda s: self._answers[s].job.has_ended, self._answers)
        return self._take_examples(list(ended))

    def finish(self) -> list[Example]:
        """Stop generating, and return the unfinished answers as far as they have got."""
        self._batcher.drain()
        examples = self._take_examples(list(self._answers))
        self._batcher.close()
        return examples

    def _take_examples(self, sequences: list[Sequence]) -> list[Example]:
        examples = []
        for sequence in sequences:
            answer, prompt_length = self._answers.pop(sequence), len(sequence.request.prompt)
            num_states = sum(map(len, answer.states))
            if num_states > prompt_length > 1:  # a shorter answer has nothing to draft
                tokens = np.array(sequence.tokens[: num_states + 1])
                states = to_numpy(mx.concatenate(answer.states))
                examples.append(Example(tokens, states, prompt_length, answer.held_out))
        return examples
