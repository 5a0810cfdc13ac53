"""Faults around a running server: in its engine, its files and its neighbours' requests."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from mtplx.paths import cache_folder
from tests.support import tiny
from tests.support.models import load
from tests.support.requests import ENDLESS, HELLO, user
from tests.support.scripted import eventually, say, server_process

pytestmark = pytest.mark.xdist_group("server")

CHAT = "/v1/chat/completions"


def test_a_dead_engine_fails_every_request_and_ends_the_process(folder):
    with (
        server_process("--model", folder, "--disk-cache", "off") as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
        http.stream("POST", CHAT, json=ENDLESS) as stream,
    ):
        fatal = http.post(CHAT, json={"messages": [user(say("\1"))]})
        health, later = http.get("/health"), http.post(CHAT, json=HELLO)
        assert [each.status_code for each in (fatal, health, later)] == [503, 503, 503]
        anthropic = http.post("/v1/messages", json={**HELLO, "max_tokens": 1})
        assert later.json()["error"]["type"] == "server_error"
        assert anthropic.json()["error"]["type"] == "api_error"
        assert "The engine has stopped (Panic)" in health.json()["error"]
        *_, error, done = filter(None, stream.iter_lines())
        assert "The engine has stopped" in error and done == "data: [DONE]"
        assert server.wait(60) == 1
    assert "Panic: a scripted panic" in "".join(server.log)


def test_left_recursion_is_refused_and_its_neighbours_keep_their_text(http):
    def reply(seed):
        body = {**HELLO, "max_tokens": 150, "temperature": 0.5, "seed": seed}
        return http.post(CHAT, json={**body, "speculative": {"mode": "mtp", "depth": 2}}).json()

    alone, bad = [reply(0), reply(1)], {**HELLO, "grammar": 'root ::= root "a"'}
    with ThreadPoolExecutor(2) as pool:
        neighbours = [pool.submit(reply, seed) for seed in (0, 1)]
        eventually(lambda: neighbours[0].done() or http.get("/stats").json()["requests_running"])
        refusals = [http.post(CHAT, json={**bad, "stream": stream}) for stream in (False, True)]
    assert [each.status_code for each in refusals] == [400, 400]
    assert "left recurs" in refusals[0].text
    assert [each.result()["choices"] for each in neighbours] == [each["choices"] for each in alone]
    assert all(each.result()["timings"]["draft_n"] for each in neighbours)


def test_files_that_change_or_fail_while_the_model_is_unloaded(folder, tmp_path):
    model, cache = shutil.copytree(folder, tmp_path / "model"), tmp_path / "cache"
    cache.mkdir()
    (cache / "kernels").symlink_to(cache_folder() / "kernels")
    prompt, options = list(b"word " * 60), {"max_tokens": 5, "temperature": 0, "logprobs": 0}

    def ask_once_unloaded():
        eventually(lambda: not http.get("/stats").json()["model_loaded"])
        return http.post("/v1/completions", json={"prompt": prompt, **options})

    def cached_tokens_and_logprobs():
        reply = ask_once_unloaded().json()
        return reply["timings"]["cache_n"], reply["choices"][0]["logprobs"]["token_logprobs"]

    with (
        server_process("--model", model, "--idle-timeout", 0.05, MTPLX_CACHE=str(cache)) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        _, old = cached_tokens_and_logprobs()
        assert cached_tokens_and_logprobs() == (len(prompt) - 1, old)

        tiny.overwrite_weights(model)
        new = [each.logprob for each in load(model).generate(prompt, **options).logprobs]
        assert cached_tokens_and_logprobs() == (0, new) and new != old

        eventually(lambda: not http.get("/stats").json()["model_loaded"])
        (cache / "prefixes").rename(cache / "moved")
        (cache / "prefixes").symlink_to("prefixes")  # unlike a lack of permission, this stops root
        assert cached_tokens_and_logprobs() == cached_tokens_and_logprobs() == (0, new)
        assert "".join(server.log).count("cannot be cached on disk") == 1

        os.rename(model, tmp_path / "away")
        assert (ask_once_unloaded().status_code, http.get("/health").status_code) == (503, 200)
        os.rename(tmp_path / "away", model)
        assert cached_tokens_and_logprobs() == (0, new)
