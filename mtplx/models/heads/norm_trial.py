"""Settle the encodings of a head's norms by trying the head against the target model.

The target model reads a short text once. Each reading of the head is then scored by how far its
predictions are from the target model's. The verdict is kept on disk.
"""

import functools
import itertools
import json
import logging
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mtplx.cache_store import CacheStore, cache_key
from mtplx.caches import TRIALS
from mtplx.kernels.interface import Span
from mtplx.kernels.registry import KernelRegistry
from mtplx.models.decoder import DecoderTarget
from mtplx.models.files.checkpoint import Checkpoint, HeadSource, fingerprint
from mtplx.models.heads.base import Head
from mtplx.models.heads.mtp import MtpHead
from mtplx.models.heads.norms import (
    ABSOLUTE,
    DELTA,
    OFFSETS,
    TWICE,
    Encodings,
    NormReading,
    describe,
    nearest_to,
    read_norms,
)
from mtplx.models.target import ForwardBatch, HiddenStates
from mtplx.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

VERDICT_FORMAT = 1
STORE_BYTES = 2**20
MAX_TOKENS = 128
MIN_GAIN = 0.01  # the share by which a change must lower the divergence
MIN_AGREEMENT = 0.2  # a head that agrees less under its best reading has some other fault
INPUT_NORMS = ("pre_fc_norm", "tap_norms", "layers.0.input_layernorm")
# The head must attend to earlier tokens to predict this well, so that all of its norms matter.
TEXT = """The lighthouse keeper wrote down the weather every morning. On Monday the wind came from \
the north, and on Tuesday the wind came from the west. After a year, the lighthouse keeper asked \
her brother to find the average temperature, so he wrote a short program:

def average_temperature(readings):
    total = 0
    for reading in readings:
        total += reading.temperature
    return total / len(readings)

The function adds up the temperature of each reading, and then divides the total by the number of \
readings. If there are no readings, it raises an error, because it cannot divide by zero."""


class Score(NamedTuple):
    divergence: float  # the mean KL divergence of the head's predictions from the target model's
    agreement: float  # the share of positions where the two rank the same token first


class Verdict(NamedTuple):
    encodings: Encodings
    agreement: float


class Sample(NamedTuple):
    tokens: mx.array
    hidden: HiddenStates


def trial_tokens(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(TEXT)[:MAX_TOKENS]


def run_target(target: DecoderTarget, tokens: list[int]) -> Sample:
    """In a cluster, every rank must call this with the same tokens."""
    span, ids = Span(target.new_cache(), len(tokens), 0), mx.array(tokens)
    layers = tuple(range(len(target.layers)))
    hidden = target.forward(ForwardBatch(ids, [span], hidden_layers=layers)).hidden
    assert hidden is not None
    mx.eval(hidden.final, *hidden.aux.values())
    return Sample(ids, hidden)


class Scorer:
    """Scores readings of the head in `source`. Each is built anew, by `build`."""

    def __init__(
        self,
        source: HeadSource,
        build: Callable[[HeadSource], Head],
        target: DecoderTarget,
        kernels: KernelRegistry,
        sample: Sample,
    ) -> None:
        self._source, self._build, self._sample = source, build, sample
        self._project: Callable[[mx.array], mx.array] = target.logits
        if (drafted := source.load().get("draft_vocab")) is not None:
            build(source)  # refuses a head that lists tokens which the model lacks
            self._project = kernels.slice_lm_head(target.output, drafted)
        logits = self._project(sample.hidden.final[1:]).astype(mx.float32)
        log_probabilities = nn.log_softmax(logits)
        self._probabilities, self._best = mx.exp(log_probabilities), logits.argmax(-1)
        self._entropy = -(self._probabilities * log_probabilities).sum(-1)

    def __call__(self, encodings: Encodings) -> Score:
        head = self._build(replace(self._source, norm_encodings=encodings))
        assert isinstance(head, MtpHead)
        tokens, hidden = self._sample
        features = head.features_of_every_row(tokens[1:], head.read(hidden)[:-1])
        logits = self._project(features).astype(mx.float32)
        cross_entropy = mx.logsumexp(logits, -1) - (self._probabilities * logits).sum(-1)
        divergence = mx.nan_to_num((cross_entropy - self._entropy).mean(), nan=mx.inf)
        agreement = mx.array(logits.argmax(-1) == self._best).mean()
        mx.eval(divergence, agreement)
        return Score(float(divergence), float(agreement))


def best_reading(reading: NormReading, score: Callable[[Encodings], Score]) -> Verdict:
    """Start from the likeliest reading, and take each change that helps until none does."""
    scored = functools.cache(lambda items: score(dict(items)))

    def score_of(encodings: Encodings) -> Score:
        return scored(tuple(sorted(encodings.items())))

    def improved(best: Encodings, changes: list[Encodings]) -> Encodings:
        rival = min((best | each for each in changes), key=lambda each: score_of(each).divergence)
        helps = score_of(rival).divergence < score_of(best).divergence * (1 - MIN_GAIN)
        return rival if helps else best

    best, before = reading.likeliest, None
    while best != before:
        before = best
        for options in reading.choices:
            best = improved(best, options)
        if best == before:
            best = improved(best, _joint_changes(reading))
    for options in reading.choices:  # a change may have helped only while another norm was wrong
        undone = best | {name: reading.likeliest[name] for name in options[0]}
        best = improved(undone, [best])
    if score_of(best).agreement < MIN_AGREEMENT:
        best = reading.likeliest
    return Verdict(best, score_of(best).agreement)


def _joint_changes(reading: NormReading) -> list[Encodings]:
    """All norms alike, and the norms before attention together, whose errors partly cancel."""
    changes = [nearest_to(encoding, reading.choices) for encoding in OFFSETS]
    of_inputs = [
        options
        for options in reading.choices
        if any(name.startswith(INPUT_NORMS) for name in options[0])
    ]
    return changes + [dict(ChainMap(*options)) for options in itertools.product(*of_inputs)]


class NormTrial:
    """What is known of one head's norms, from its files and from a trial now or earlier."""

    def __init__(self, source: HeadSource, checkpoint: Checkpoint) -> None:
        self._source, weights = source, source.load()
        self.reading = read_norms(source, weights)
        self._verdict: Verdict | None = None
        if not self.reading.is_certain:
            # Fingerprints only sample a file, and a repaired head differs in its norms alone.
            norms = [
                float(weights[name].astype(mx.float32).sum()) for name in self.reading.likeliest
            ]
            files = [checkpoint.revision, checkpoint.stored_config, fingerprint(source.files)]
            key = cache_key(json.dumps([*files, source.declared, norms], sort_keys=True))
            self._name = f"{VERDICT_FORMAT}-{key}.json"
            self._verdict = read_verdict(self._name, self.reading)

    @staticmethod
    def applies_to(source: HeadSource) -> bool:
        return {"fc.weight", "pre_fc_norm_hidden.weight"} <= set(source.names.values())

    @property
    def is_needed(self) -> bool:
        return not self.reading.is_certain and self._verdict is None

    def run(self, scorer: Callable[[Encodings], Score]) -> None:
        log.info("Trying the head in %s to find how its norms are stored (once)", self._source.name)
        self._verdict = best_reading(self.reading, scorer)
        _write_verdict(self._name, self._verdict)

    def settled(self) -> HeadSource:
        """The head with the encodings that were decided. They are logged unless it states them."""
        verdict, name = self._verdict, self._source.name
        encodings = verdict.encodings if verdict else self.reading.likeliest
        evidence = self.reading.evidence
        if verdict:
            agreement = f"it agreed with the target model on {verdict.agreement:.0%} of tokens"
            if verdict.agreement >= MIN_AGREEMENT:
                evidence = f"by a trial in which {agreement}"
            else:
                evidence += f"; a trial settled nothing, since {agreement}"
        level = logging.INFO if self.reading.choices else logging.DEBUG
        log.log(
            level, "The norms of the head in %s are %s (%s)", name, describe(encodings), evidence
        )
        return replace(self._source, norm_encodings=encodings)


def _store() -> CacheStore:
    return CacheStore(TRIALS.folder, STORE_BYTES, sync=False)


def read_verdict(name: str, reading: NormReading) -> Verdict | None:
    """None if there is no such file, or if it is damaged."""
    try:
        verdict = Verdict(**json.loads(_store().path(name).read_bytes()))
        encodings = {norm: verdict.encodings[norm] for norm in reading.likeliest}
        agreement = float(verdict.agreement)
    except (OSError, ValueError, TypeError, KeyError):
        return None
    if not all(each in (DELTA, ABSOLUTE, TWICE) for each in encodings.values()):
        return None
    _store().touch(name)
    return Verdict(encodings, agreement)


def _write_verdict(name: str, verdict: Verdict) -> None:
    text, store = json.dumps(verdict._asdict()), _store()
    try:
        store.make_room(len(text))
        with store.writing(name) as temporary:
            temporary.write_text(text, encoding="utf-8")
    except OSError as error:
        log.warning("The trial of the head cannot be kept, so each start repeats it: %s", error)
