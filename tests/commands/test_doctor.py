"""`mtplx doctor`."""

import json

import pytest

from tests.support import tiny


@pytest.mark.parametrize(
    ("declared", "cause"), [("absolute", "Read as delta"), (None, "untrained")]
)
def test_doctor_names_why_drafts_are_rejected(cli, tmp_path, declared, cause):
    (config, weights), _ = tiny.parts("qwen3_5")
    if declared:
        tiny.make_agreeable("qwen3_5", weights, None)
    tiny.save_tokenizer(tiny.save(tmp_path, {**config, "mtp_norm_encoding": declared}, weights))
    report = json.loads(cli("doctor", "--model", tmp_path, "--json", code=1).stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["healthy"], checks["acceptance"]["ok"], checks["agreement"]["ok"]) == (
        False,
        False,
        True,
    )
    assert cause in checks["acceptance"]["detail"]
