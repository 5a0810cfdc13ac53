"""Listing, describing, loading and unloading models, and what cannot be done to them."""

import math
import shutil

import httpx
import mlx.core as mx
import ollama
import pytest

from mtplx.models.files.checkpoint import Checkpoint
from mtplx.server.ollama.description import parameter_count
from mtplx.server.ollama.options import asks_to_unload
from tests.support import tiny
from tests.support.requests import user
from tests.support.scripted import eventually, say, server_process

pytestmark = pytest.mark.xdist_group("server")


def test_two_models_are_listed_shown_loaded_and_unloaded(folder, checkpoint, tmp_path):
    plain = shutil.copytree(checkpoint(), tmp_path / "plain")
    tiny.save_tokenizer(
        plain, special=[*tiny.SPECIAL, "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    )
    first, second = f"{folder}:latest", f"{plain}:latest"

    def loaded():
        return [model.model for model in client.ps().models]

    with (
        server_process("--model", folder, "--model", plain, "--disk-cache", "off") as server,
        ollama.Client(server.url, timeout=60) as client,
    ):
        listed = client.list().models
        assert [model.model for model in listed] == [first, second]
        assert listed[1].size == (plain / "model.safetensors").stat().st_size
        assert listed[0].digest != listed[1].digest
        assert client.show(first).capabilities == ["completion", "tools", "thinking"]
        assert client.show("Plain").capabilities == ["completion", "insert"]
        assert client.generate(second, keep_alive="0s").done_reason == "unload"
        assert loaded() == [first]

        assert client.chat(second).done_reason == "load"
        assert loaded() == [first, second]
        assert client.chat(first, [], keep_alive=0).done_reason == "unload"
        assert loaded() == [second]

        middle = client.generate(second, say("x, y<fim_prefix>z"), suffix="):", keep_alive=0)
        assert (middle.model, middle.response, middle.context) == (second, "x, y", None)
        eventually(lambda: loaded() == [])
        assert client.chat("llama3", [user(say("Hi"))]).model == str(folder)
        assert loaded() == [first]

        shutil.rmtree(plain)
        assert [model.size for model in client.list().models] == [listed[0].size, 0]
        with pytest.raises(ollama.ResponseError, match="plain"):
            client.show(second)


def test_show_and_ps_give_the_context_window(client, http):
    shown = client.show("any")
    architecture = shown.modelinfo["general.architecture"]
    assert shown.modelinfo[f"{architecture}.context_length"] == 50_000
    assert shown.details.family == architecture == "llama"
    assert shown.template == tiny.AGENT_TEMPLATE and "num_ctx 50000" in shown.parameters
    assert http.post("/api/show", json={"name": "any"}).json()["model_info"] == shown.modelinfo
    (running,) = client.ps().models
    assert running.context_length == 50_000 and running.size > 0


def test_packed_weights_count_as_their_parameters(tmp_path):
    shapes = {"a.weight": (8, 128), "a.bias": (8,), "b.weight": (4, 64), "norm.weight": (64,)}
    weights = {name: mx.ones(shape) for name, shape in shapes.items()}
    layouts = {"group_size": 64, "bits": 4, "b": {"group_size": 32, "bits": 8}}
    for module, layout in (("a", {"group_size": 64, "bits": 4}), ("b", layouts["b"])):
        packed = mx.quantize(weights[f"{module}.weight"], **layout)
        weights |= zip(
            (f"{module}.{k}" for k in ("weight", "scales", "biases")), packed, strict=True
        )
    tiny.save(tmp_path, {"model_type": "llama", "quantization": layouts}, weights)
    assert parameter_count(Checkpoint(tmp_path, "m")) == sum(map(math.prod, shapes.values()))


def test_only_a_keep_alive_of_zero_unloads():
    zeros = [0, 0.0, "0", "0s", "0m", "0h0m0s", "0.0ms", "-0s"]
    others = [None, -1, 300, "", "5m", "-1m", "0.5s", "0h10m", "10s", "05m"]
    assert [each for each in zeros + others if asks_to_unload({"keep_alive": each})] == zeros


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda client: client.pull("me/other"), "mtplx pull"),
        (lambda client: list(client.pull("me/other", stream=True)), "mtplx pull"),
        (lambda client: client.delete("m"), "mtplx rm"),
        (lambda client: client.create("m", from_="n"), "does not create"),
        (lambda client: client.copy("m", "n"), "does not create"),
        (lambda client: client.push("m"), "does not create"),
        (lambda client: client.embed("m", "text"), "embeddings"),
        (lambda client: client.embeddings("m", "text"), "embeddings"),
    ],
)
def test_refusals_name_the_remedy(client, call, words):
    with pytest.raises(ollama.ResponseError, match=words) as raised:
        call(client)
    assert raised.value.status_code == 400


def test_a_served_model_needs_no_download(client):
    assert client.pull(client.list().models[0].model).status == "success"


def test_every_error_is_one_string(server, http):
    responses = [
        httpx.get(f"{server.url}/api/tags"),
        http.get("/api/tags", headers={"Origin": "null"}),
        http.get("/api/other"),
        http.get("/api/chat"),
        http.post("/api/show", content="{"),
        http.post("/api/show", json={"model": 3}),
    ]
    assert [each.status_code for each in responses] == [401, 403, 404, 405, 400, 400]
    assert all(isinstance(each.json()["error"], str) for each in responses)


def test_probes(http):
    version = http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # what VS Code's Copilot Chat needs
    assert [http.head(path).status_code for path in ("/", "/api/tags", "/api/version")] == [200] * 3
    on_ollamas_port = {"Host": "localhost:11434"}
    assert http.get("/", headers=on_ollamas_port).text == "Ollama is running"
    for headers in ({}, {**on_ollamas_port, "Accept": "text/html,*/*"}):
        assert http.get("/", headers=headers).headers["content-type"].startswith("text/html")
