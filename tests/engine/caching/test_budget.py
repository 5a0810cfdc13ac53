"""The memory budget."""

from dataclasses import replace

import pytest

import mtplx


def test_the_budget_sets_the_context_window(llama):
    budget = replace(llama.budget, total=llama.budget.weights + 4_000_000)
    window = budget.context_window(8192, None)
    assert budget.sequence(window) <= budget.caches < budget.sequence(window + 2)
    with pytest.raises(mtplx.OptionError, match=f"room for {window} tokens"):
        budget.context_window(8192, window + 1)
