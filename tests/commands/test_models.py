"""`mtplx models`."""

import json


def test_the_built_in_packs_are_listed(cli):
    assert {"smollm2-135m", "qwen-3.8-27b"} <= {
        m["name"] for m in json.loads(cli("models", "--json").stdout)["models"]
    }
