"""Training data: the model's own answers, with its hidden state at every position."""

import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.engine.engine import Engine
from mtplx.engine.sequence import Sequence
from mtplx.forge.prompts import conversations
from mtplx.types import Options, Sampling

log = logging.getLogger(__name__)

BATCH = 50
ANSWER_TOKENS = 224
SHARD_EXAMPLES = 100
# Low temperatures resemble greedy text; higher ones cover more of the language.
TEMPERATURES = (0.3, 0.6, 0.8)


class Example(NamedTuple):
    tokens: Any  # [length]
    hidden: Any  # [length - 1, width], float16
    prompt_length: int


def read_examples(folder: Path) -> list[Example]:
    examples = []
    for path in sorted(folder.glob("shard-*.npz")):
        with np.load(path) as shard:
            for i, prompt_length in enumerate(shard["prompt_lengths"]):
                examples.append(Example(shard[f"tokens{i}"], shard[f"hidden{i}"], prompt_length))
    return examples


def write_examples(engine: Engine, folder: Path, count: int, seed: int) -> None:
    """Add shards to `folder` until it holds `count` examples."""
    folder.mkdir(parents=True, exist_ok=True)
    done = len(list(folder.glob("shard-*.npz")))
    answers = _answers(engine, seed=(seed << 20) + done)
    for index in range(done, -(-count // SHARD_EXAMPLES)):
        started = time.monotonic()
        examples = [next(answers) for _ in range(SHARD_EXAMPLES)]
        arrays: dict[str, Any] = {"prompt_lengths": [e.prompt_length for e in examples]}
        for i, example in enumerate(examples):
            arrays |= {f"tokens{i}": example.tokens, f"hidden{i}": example.hidden}
        np.savez(folder / "partial.npz", **arrays)
        (folder / "partial.npz").replace(folder / f"shard-{index:05}.npz")
        rate = sum(len(e.tokens) - e.prompt_length for e in examples) / (time.monotonic() - started)
        log.info("%d of %d answers, %.0f tok/s", (index + 1) * SHARD_EXAMPLES, count, rate)


def _answers(engine: Engine, seed: int) -> Iterator[Example]:
    tokenizer = engine.model.tokenizer
    pieces = (tokenizer.decode([token]) for token in range(min(len(tokenizer.wrapped), 20_000)))
    words = [piece.strip() for piece in pieces if re.fullmatch(r" [a-z]{6,}", piece)]
    prompts = enumerate(conversations(words or ["things"], seed), start=seed << 24)
    running: dict[Sequence, list[Any]] = {}
    while True:
        while len(running) < BATCH:
            number, messages = next(prompts)
            temperature = TEMPERATURES[number % len(TEMPERATURES)]
            sampling = Sampling(temperature=temperature, top_k=20, seed=number)
            options = Options(sampling=sampling, max_tokens=ANSWER_TOKENS)
            running[engine.start(tokenizer.encode_chat(messages), options)] = []
        sequences = list(running)
        _, verdicts = engine.round(sequences)
        states = [verdict.features.hidden.astype(mx.float16) for verdict in verdicts]
        mx.eval(states)
        for sequence, hidden in zip(sequences, states, strict=True):
            running[sequence].append(np.array(hidden))
            if sequence.result:
                tokens, whole = np.array(sequence.tokens), np.concatenate(running.pop(sequence))
                yield Example(tokens, whole, sequence.stats.prompt_tokens)
