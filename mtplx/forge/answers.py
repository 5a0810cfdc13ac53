"""The model answers prompts in batches, and its state at every position is kept."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mtplx.engine.round.engine import Engine
from mtplx.engine.sequence import Sequence
from mtplx.forge.examples import Example, Stored
from mtplx.forge.prompts import HELD_OUT_EVERY
from mtplx.forge.start import aux_layers
from mtplx.model import Model
from mtplx.models.target import HiddenStates
from mtplx.types import Options, Sampling

ANSWER_TOKENS = 256
MAX_PROMPT_TOKENS = 1024
MAX_HELD_OUT = 48
MIN_BATCH, MAX_BATCH = 4, 64
ANSWER_SECONDS = 60  # an interrupt loses the answers under way, so a batch should take no longer
PROBE_TOKENS = 64
# Low temperatures resemble greedy text; higher ones cover more of the language.
TEMPERATURES = (0.1, 0.4, 0.7)

Prompts = Callable[[int, bool], Iterator[list[int]]]  # from a seed, and whether held out


@dataclass
class _Answer:
    held_out: bool
    states: list[Any] = field(default_factory=list)


class DataGenerator:
    def __init__(self, model: Model, prompts: Prompts, done: list[Stored]) -> None:
        """It goes on from the answers that are `done`, with other prompts."""
        self._engine = Engine(model.loaded, model.context_window)
        self._engine.taps = aux_layers(len(model.loaded.target.layers))
        self._running: dict[Sequence, _Answer] = {}
        self.started, self._prompts = len(done), prompts(len(done), False)
        first = sum(example.held_out for example in done)
        self._held_out = itertools.islice(prompts(0, True), first, MAX_HELD_OUT)
        self.tok_s = self._probe(min(PROBE_TOKENS, model.context_window - 1))
        batch = min(MAX_BATCH, max(MIN_BATCH, self.tok_s * ANSWER_SECONDS // ANSWER_TOKENS))
        self._batch, self._budget = int(batch), model.budget
        width = model.loaded.target.model.args.hidden_size
        self.token_bytes = 2 * width * (1 + len(self._engine.taps))

    def _probe(self, tokens: int) -> float:
        """The speed of reading a prompt, which a batch of answers cannot beat."""
        for _ in range(2):
            started = time.perf_counter()
            self._engine.generate([0] * tokens, Options(max_tokens=1))
        return tokens / (time.perf_counter() - started)

    def _has_room(self) -> bool:
        longest = [s.stats.prompt_tokens + ANSWER_TOKENS for s in self._running]
        needed = sum(map(self._budget.sequence, [*longest, MAX_PROMPT_TOKENS + ANSWER_TOKENS]))
        return not longest or (len(longest) < self._batch and needed <= self._budget.caches)

    def _start(self) -> None:
        number, self.started = self.started, self.started + 1
        held_out = None if number % HELD_OUT_EVERY else next(self._held_out, None)
        temperature = 0 if held_out else TEMPERATURES[number % len(TEMPERATURES)]
        sampling = Sampling(temperature=temperature, top_k=20, seed=number)
        options = Options(sampling=sampling, max_tokens=ANSWER_TOKENS)
        sequence = self._engine.start(held_out or next(self._prompts), options)
        self._running[sequence] = _Answer(bool(held_out))

    def step(self) -> list[Example]:
        """One round. Returns the answers that it ended."""
        if self._has_room():  # one at a time, so that they do not all end together
            self._start()
        sequences = list(self._running)
        states = [_states(verdict.features) for verdict in self._engine.round(sequences)[1]]
        mx.eval(states)
        for sequence, rows in zip(sequences, states, strict=True):
            self._running[sequence].states.append(np.array(rows))
        return self._take([sequence for sequence in sequences if sequence.result])

    def finish(self) -> list[Example]:
        """The answers under way, as far as they have got."""
        return self._take(list(self._running))

    def _take(self, sequences: list[Sequence]) -> list[Example]:
        examples = []
        for sequence in sequences:
            answer, prompt = self._running.pop(sequence), sequence.stats.prompt_tokens
            if len(sequence.tokens) > prompt + 1 and prompt > 1:  # or there is nothing to draft
                tokens, states = np.array(sequence.tokens), np.concatenate(answer.states)
                examples.append(Example(tokens, states, prompt, answer.held_out))
        return examples


def _states(features: HiddenStates) -> mx.array:
    """Taps are stored normalised, as the head reads them, or they could overflow float16."""
    taps = [mx.fast.rms_norm(tap, None, 1e-6) for _, tap in sorted(features.taps.items())]
    return mx.stack([features.hidden, *taps], axis=1).astype(mx.float16)
