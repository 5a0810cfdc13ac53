"""Compare two replies, on machines whose matmuls may round differently for each row count."""

import pytest
from hypothesis import settings

# In bfloat16, rounding can swap two close logits. At this temperature the seed's noise sets a wide
# margin between tokens, and the log probabilities, which come before it, show what the model did.
WIDE_MARGINS = {"temperature": 100, "logprobs": 0}
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 1e-3, 0.08  # of a log probability


def examples(count):
    """Settings for a property test that tries the same examples in every run."""
    return settings(derandomize=True, deadline=None, max_examples=count, database=None)


def assert_same_reply(result, expected, tolerance=FLOAT32_TOLERANCE):
    for name in ("tokens", "text", "finish_reason", "stop_string"):
        assert getattr(result, name) == getattr(expected, name), name
    assert result.stats.reasoning_tokens == expected.stats.reasoning_tokens
    for entry, other in zip(result.logprobs, expected.logprobs, strict=True):
        assert entry.token == other.token
        assert _values(entry) == pytest.approx(_values(other), abs=tolerance)


def _values(entry):
    return [entry.logprob, *(logprob for _, logprob in entry.top)]
