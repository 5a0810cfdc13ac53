"""Sample the target's tokens on the device, and then decide on the host which drafts stand."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.engine.drafting.drafter import Draft
from mtplx.engine.round.batch import SampledTokens
from mtplx.engine.sequence import Sequence
from mtplx.kernels.device import Device
from mtplx.kernels.platform import Platform
from mtplx.stats import Logprob


class AcceptResult(NamedTuple):
    tokens: list[int]  # the accepted drafts, then the target's own token
    logprobs: tuple[Logprob, ...] = ()


def sample(
    platform: Platform,
    sequence: Sequence,
    draft: Draft,
    logits: mx.array,
    unread_token: mx.array | None,
) -> SampledTokens:
    """Build the sampling of one sequence's rows. `unread_token` is its newest token, if the round
    that samples that is still in flight."""
    request = sequence.request
    if processor := sequence.logits_processor:
        unconfirmed = draft.tokens if unread_token is None else unread_token
        logits = processor.penalize(logits, unconfirmed)
        if processor.may_mask(len(unconfirmed)):
            platform.device.dispatch_early([logits])  # the masks are made while the pass runs
            logits = processor.mask(logits, draft.read(platform.device))
    first_index = sequence.num_scheduled - len(draft.sources)  # of the first token to be sampled
    params = [request.sampling_params(first_index + row) for row in range(len(logits))]
    if draft.distributions is None:
        sampled = SampledTokens(platform.sampler.sample(logits, params)[0])
    else:
        sampled = _rejection_sample(sequence, draft, platform.sampler.distribution(logits, params))
    if (count := request.options.logprobs) is None:
        return sampled
    logits = logits.astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    best = mx.argpartition(-logprobs, max(0, count - 1))[:, :count]
    return sampled._replace(logprobs=(logprobs, best))


def residual(target: mx.array, drafted: mx.array) -> mx.array:
    """What is left of the target's distribution once accepted drafts have had their share."""
    return mx.maximum(target - drafted, 0)


def _rejection_sample(sequence: Sequence, draft: Draft, target: mx.array) -> SampledTokens:
    """Accept with min(1, p/q), or else sample the residual. The last row has no draft, so q = 0."""
    assert draft.distributions is not None
    rows, size = target.shape
    drafted = mx.pad(draft.distributions, [(0, 1), (0, size - draft.distributions.shape[1])])

    def uniforms(purpose: str) -> mx.array:
        start = len(sequence.tokens)
        keys = [sequence.request.independent_key(purpose, start, row) for row in range(rows)]
        return mx.array([(key >> 41) / 2**23 for key in keys])

    at = mx.arange(rows - 1), draft.tokens
    accepted = uniforms("accept")[:-1] * drafted[at] < target[at]
    weights = residual(target, drafted)
    # Rounding can reject a draft where nothing is left over.
    weights = mx.where(weights.max(axis=-1, keepdims=True) > 0, weights, target)
    running = mx.cumsum(weights, axis=-1)
    reached = running >= uniforms("residual")[:, None] * running[:, -1:]
    return SampledTokens((reached & (weights > 0)).argmax(axis=-1), accepted)


def accept(device: Device, sampled: SampledTokens, draft: Draft) -> AcceptResult:
    """Read a finished round's results for one sequence."""
    own = device.read(sampled.tokens)
    drafts = device.read(draft.tokens) if draft.host_tokens is None else draft.host_tokens
    if sampled.accepted is None:
        is_accepted = [drafted == token for drafted, token in zip(drafts, own, strict=False)]
    else:
        is_accepted = device.read(sampled.accepted)
    num_accepted = [*is_accepted, False].index(False)
    tokens = [*drafts[:num_accepted], own[num_accepted]]
    return AcceptResult(tokens, _logprobs(device, sampled, tokens) if sampled.logprobs else ())


def _logprobs(device: Device, sampled: SampledTokens, tokens: list[int]) -> tuple[Logprob, ...]:
    table, best = np.asarray(sampled.logprobs[0]), device.read(sampled.logprobs[1])
    entries = []
    for row, token in enumerate(tokens):
        scored = [(other, float(table[row, other])) for other in best[row]]
        top = sorted((pair for pair in scored if pair[1] > -mx.inf), key=lambda pair: -pair[1])
        entries.append(Logprob(token, float(table[row, token]), tuple(top)))
    return tuple(entries)
