"""The copy bonus, with which a forged head favours tokens that followed the same words earlier.

The bonus depends on a token's copy level. The level is 0 if the token is not in the context.
Otherwise it is 1 plus the length of the longest suffix of the context, up to MAX_MATCH_LENGTH, that
the token has followed before.
"""

import mlx.core as mx

MAX_MATCH_LENGTH = 6
LEVELS = MAX_MATCH_LENGTH + 2
WINDOW = 2048  # tokens of context


def favour_copies(
    logits: mx.array, ids: mx.array, context: mx.array, bonuses: mx.array, vocabulary: int
) -> mx.array:
    """Add to `logits` [1, len(ids)] the bonus for each token's level."""
    padded = mx.pad(context, (MAX_MATCH_LENGTH, 0), constant_values=-1)
    before = mx.as_strided(padded, (len(context), MAX_MATCH_LENGTH), (1, 1))
    same = (before == padded[-MAX_MATCH_LENGTH:]).astype(mx.int32)
    matched = mx.cumprod(same, axis=1, reverse=True).sum(axis=1)
    levels = mx.zeros(vocabulary, mx.int32).at[context].maximum(1 + matched)
    return logits + bonuses[levels[ids]]
