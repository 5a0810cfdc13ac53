"""Chat templates that misbehave."""

import pytest

import mtplx
from mtplx.models.tokenizer import Tokenizer
from tests.support import tiny


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{% for i in range(10**9) %}{% endfor %}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{{ 1 // 0 }}",
    ],
)
def test_chat_templates_run_in_a_sandbox(tmp_path, template):
    with pytest.raises(mtplx.OptionError, match="template refused"):
        Tokenizer.load(tiny.save_tokenizer(tmp_path, template), []).render(
            [{"role": "user", "content": "Hi"}]
        )
