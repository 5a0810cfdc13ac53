"""A request is checked before it reaches the engine."""

import pytest

import mtplx
from mtplx.types import Grammar
from tests.support.conversations import PROMPT
from tests.support.models import load


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar": Grammar("gbnf", "root ::= missing")}, "missing"),
        ({"json_schema": {"type": "nonsense"}}, "nonsense"),
        ({"json_schema": Grammar("json_schema", "{")}, "not valid"),
        ({"grammar": Grammar("gbnf", 'root ::= "a"'), "json_schema": {}}, "not both"),
        ({"logit_bias": {9999: 1}}, "9999"),
        ({"depth": 4}, "cap of 3.*--experimental"),
        ({"depth": 9, "experimental": True}, "limit of 8"),
        ({"spec_draft_n_max": -1}, "at least 0"),
        ({"spec_draft_n_max": 2, "spec_draft_n_min": 3}, "n-min"),
        ({"spec_type": "draft-simple"}, "small model"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temprature": 1}, "Did you mean temperature"),
    ],
)
def test_bad_options_are_refused_before_anything_is_generated(llama, options, cause):
    with pytest.raises(mtplx.OptionError, match=cause):
        llama.stream(PROMPT, **options)


def test_the_context_window_is_refused_or_filled(checkpoint):
    model = load(checkpoint(), context_window=40)
    assert len(model.generate(PROMPT, ignore_eos=True, max_tokens=999).tokens) == 40 - len(PROMPT)
    for prompt in ([1] * 40, "x" * 10**7):
        with pytest.raises(mtplx.ContextError, match="window of 40"):
            model.generate(prompt)
