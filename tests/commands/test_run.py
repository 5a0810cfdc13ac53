"""`mtplx run`."""

import json
import re

SUMMARY = r"speculation: \d\.\d\d tokens/forward \(\d+ forwards per 20 tokens\) \| MTP acceptance \d+% \(\d+/\d+\)"


def test_run(cli, checkpoint):
    options = "--model", checkpoint(), "--max-tokens", 20, "--ignore-eos"
    streamed = cli("run", "Hello", *options, "--depth", 2)
    assert re.match(SUMMARY, streamed.stderr)
    reply = json.loads(
        cli("run", *options, "--json", "--generation-mode", "ar", input="\ufeffHello\r\n").stdout
    )
    assert (reply["text"] + "\n").encode() == streamed.stdout_bytes
    assert (len(reply["tokens"]), reply["finish_reason"]) == (20, "length")
    expected = {"generated_tokens": 20, "forwards": 20, "drafted": 0, "depth": 0, "ranks": 1}
    assert expected.items() <= reply["stats"].items()
    assert (
        json.loads(cli("run", "Hello", "--raw", "--json", *options).stdout)["stats"][
            "prompt_tokens"
        ]
        == 5
    )
