"""Which drafts stand, and the token that follows them."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.engine.round.verify import TargetOutput
from mtplx.engine.sequence import AcceptResult, Draft, Sequence
from mtplx.kernels import Backend
from mtplx.kernels.interface import to_list
from mtplx.stats import Logprob
from mtplx.types import OptionError


class SampledTokens(NamedTuple):
    """Still on the device."""

    own: mx.array  # for each row, the token to emit if the round ends there
    passed: mx.array | None = None  # for each draft; None means "where it equals `own`"
    logprobs: tuple[mx.array, ...] = ()  # all of them, then the best tokens


def accept(
    backend: Backend, sequences: list[Sequence], drafts: list[Draft], verified: list[TargetOutput]
) -> list[AcceptResult]:
    judgements: list[SampledTokens | OptionError | None] = []
    needed: list[mx.array] = []
    for sequence, draft, (_, logits) in zip(sequences, drafts, verified, strict=True):
        try:
            judgements.append(None if logits is None else _judge(backend, sequence, draft, logits))
        except OptionError as error:  # a grammar has outgrown llguidance's limits
            judgements.append(error)
        needed += draft.confidences if sequence.decoding else sequence.cache.arrays()
        if isinstance(last := judgements[-1], SampledTokens):
            needed += [x for x in (last.own, last.passed, *last.logprobs) if x is not None]
    backend.evaluate(needed)  # the round's one sync
    return [
        _verdict(judgement, draft, part)
        for judgement, draft, part in zip(judgements, drafts, verified, strict=True)
    ]


def _judge(backend: Backend, sequence: Sequence, draft: Draft, logits: mx.array) -> SampledTokens:
    if sequence.rules:
        logits = sequence.rules.adjust(logits, to_list(draft.tokens))
    params = [sequence.draw(ahead) for ahead in range(len(logits))]
    if draft.distributions is None:
        judgement = SampledTokens(backend.sample(logits, params)[0])
    else:
        judgement = _rejection_sample(sequence, draft, backend.distribution(logits, params))
    if (count := sequence.options.logprobs) is None:
        return judgement
    logits = logits.astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    best = mx.argpartition(-logprobs, max(0, count - 1))[:, :count]
    return judgement._replace(logprobs=(logprobs, best))


def residual(target: mx.array, drafted: mx.array) -> mx.array:
    """What is left of the target's distribution once accepted drafts have had their share."""
    return mx.maximum(target - drafted, 0)


def _rejection_sample(sequence: Sequence, draft: Draft, target: mx.array) -> SampledTokens:
    """Accept with min(1, p/q), else draw from the residual. The last row has no draft, so q = 0."""
    assert draft.distributions is not None
    rows, size = target.shape
    drafted = mx.pad(draft.distributions, [(0, 1), (0, size - draft.distributions.shape[1])])

    def uniforms(purpose: str) -> mx.array:
        return mx.array([(sequence.fresh_key(purpose, row) >> 41) / 2**23 for row in range(rows)])

    at = mx.arange(rows - 1), draft.tokens
    passed = uniforms("accept")[:-1] * drafted[at] < target[at]
    weights = residual(target, drafted)
    # Rounding can reject where nothing is left over.
    weights = mx.where(weights.max(axis=-1, keepdims=True) > 0, weights, target)
    running = mx.cumsum(weights, axis=-1)
    reached = running >= uniforms("residual")[:, None] * running[:, -1:]
    return SampledTokens((reached & (weights > 0)).argmax(axis=-1), passed)


def _verdict(
    judgement: SampledTokens | OptionError | None, draft: Draft, part: TargetOutput
) -> AcceptResult:
    if not isinstance(judgement, SampledTokens):
        return AcceptResult([], draft, part.features, error=judgement)
    own, guesses = to_list(judgement.own), to_list(draft.tokens)
    if judgement.passed is None:
        passed = [guess == token for guess, token in zip(guesses, own, strict=False)]
    else:
        passed = to_list(judgement.passed)
    accepted = [*passed, False].index(False)
    tokens = [*guesses[:accepted], own[accepted]]
    return AcceptResult(tokens, draft, part.features, _logprobs(judgement, tokens))


def _logprobs(judgement: SampledTokens, tokens: list[int]) -> tuple[Logprob, ...]:
    if not judgement.logprobs:
        return ()
    table, best = np.asarray(judgement.logprobs[0]), to_list(judgement.logprobs[1])
    entries = []
    for row, token in enumerate(tokens):
        ranked = sorted(best[row], key=lambda other: -table[row, other])
        top = tuple(
            (other, float(table[row, other])) for other in ranked if table[row, other] > -mx.inf
        )
        entries.append(Logprob(token, float(table[row, token]), top))
    return tuple(entries)
