"""Made-up conversations, for tests of the prefix cache."""

import random

OPTIONS = {"max_tokens": 12, "ignore_eos": True, "temperature": 0.5, "seed": 1, "depth": 2}


def words(seed, count=20):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefgh", k=4)) for _ in range(count))


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def ask(model, prompt):
    """The tokens reused, once the reply and its drafts are known to equal those without a cache."""
    cached, fresh = (model.generate(prompt, cache_prompt=use, **OPTIONS) for use in (True, False))
    assert (cached.tokens, cached.stats.accepted, fresh.stats.cached_tokens) == (
        fresh.tokens,
        fresh.stats.accepted,
        0,
    )
    return cached.stats.cached_tokens
