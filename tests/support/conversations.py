"""Made-up conversations, for tests of the prefix cache."""

import random

from tests.support.replies import BFLOAT16_TOLERANCE, assert_same_reply

PROMPT = list(b"one two three, one two three, one two")
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "temperature": 0.5, "seed": 1, "depth": 2}


def words(seed, count=20):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefgh", k=4)) for _ in range(count))


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def ask(model, prompt, **overrides):
    """The tokens reused, once the reply and its drafts are known to equal those without a cache."""
    options = OPTIONS | overrides
    cached, fresh = (model.generate(prompt, cache_prompt=use, **options) for use in (True, False))
    assert_same_reply(cached, fresh, BFLOAT16_TOLERANCE)
    assert (cached.stats.accepted, fresh.stats.cached_tokens) == (fresh.stats.accepted, 0)
    return cached.stats.cached_tokens
