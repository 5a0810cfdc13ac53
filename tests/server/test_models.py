"""Several models behind one port."""

import asyncio
import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from mtplx.server import catalog
from mtplx.server.app import create_app
from mtplx.server.guards import Access
from mtplx.server.models import ServedModel
from mtplx.server.service import Service
from mtplx.settings import schema, sources
from mtplx.types import ModelError, OptionError
from tests.support.models import load

BODY = {"prompt": [5, 6, 7, 8], "max_tokens": 8, "ignore_eos": True, "seed": 1}


def settings(**values):
    return sources.parse(schema.ModelSettings, values)


@contextlib.contextmanager
def serving(default, *others):
    model = load(default)
    configs = catalog.other_models(model.load_config, settings(), list(map(str, others)), [])
    service = Service(model, 2, 8, others=configs)
    try:
        with TestClient(create_app(service, Access()), "http://localhost") as client:
            yield service, client
    finally:
        service.engine_thread.stop()


def complete(client, name):
    reply = client.post("/v1/completions", json={**BODY, "model": str(name)}).json()
    return reply["model"], reply["choices"][0]["text"]


def alone(folder):
    options = {key: value for key, value in BODY.items() if key != "prompt"}
    return str(folder), load(folder).generate(BODY["prompt"], **options).text


def loaded(client):
    return [entry["loaded"] for entry in client.get("/v1/models").json()["data"]]


@pytest.fixture
def folders(checkpoint):
    return checkpoint("llama"), checkpoint("qwen3_5")


def test_a_request_picks_its_model_which_is_then_loaded(folders):
    first, second = folders
    with serving(first, second) as (service, client):
        assert loaded(client) == [True, False]
        for name in (second, second.name.upper(), f"{second.name}:latest"):
            assert complete(client, name) == alone(second)
        assert loaded(client) == [True, True]
        assert client.get(f"/v1/models/{second.name}").json()["id"] == str(second)
        asyncio.run(service.unload(service.models.default))
        assert loaded(client) == [False, True]
        assert complete(client, first) == alone(first) != alone(second)


def test_any_other_name_gets_the_default_and_touches_neither_disk_nor_hub(folders, hub):
    first, second = folders
    with serving(first) as (_, client):
        for name in ("gpt-4o", "me/tiny", "smollm2-135m", second, ""):
            assert complete(client, name) == alone(first)
    assert hub.fetched == []


def test_clients_that_alternate_under_a_budget_for_one_get_each_models_text(folders, monkeypatch):
    monkeypatch.setattr(
        ServedModel,
        "weight_bytes",
        property(lambda self: self.load_config.machine.memory_budget // 2),
    )
    with serving(*folders) as (_, client), ThreadPoolExecutor(4) as pool:

        def ask(folder):
            return complete(client, folder), sum(loaded(client))

        answers, counts = zip(*pool.map(ask, folders * 6), strict=True)
    assert list(answers) == list(map(alone, folders)) * 6
    assert max(counts) == 1


def test_a_model_whose_files_have_gone_gets_a_503_and_the_other_goes_on(folders, tmp_path):
    gone = shutil.copytree(folders[1], tmp_path / "gone")
    with serving(folders[0], gone) as (_, client):
        shutil.rmtree(gone)
        response = client.post("/v1/completions", json={**BODY, "model": "gone"})
        assert response.status_code == 503
        assert f"{gone} could not be loaded" in response.text
        assert complete(client, "other") == alone(folders[0])
        shutil.copytree(folders[1], gone)
        assert complete(client, "gone") == (str(gone), alone(folders[1])[1])


def test_a_named_model_must_work_and_an_installed_one_is_only_left_out(llama, hub, caplog):
    with pytest.raises(ModelError, match="Unknown model"):
        catalog.other_models(llama.load_config, settings(), ["nothing"], [])
    assert catalog.other_models(llama.load_config, settings(), [], ["me/tiny"]) == []
    assert "me/tiny is not served: me/tiny is not on this machine" in caplog.text
    assert hub.fetched == []
    (named,) = catalog.other_models(llama.load_config, settings(), ["me/tiny"], ["me/tiny"])
    assert (named.files.pack.name, catalog.installed_names()) == ("me/tiny", ["me/tiny"])
    assert catalog.default_among(["me/tiny"], settings()) == "me/tiny"
    assert catalog.default_among(["me/tiny"], settings(model="smollm2-135m")) is None


def test_the_head_and_a_long_window_are_only_for_the_default(folders):
    first, second = map(str, folders)
    given = settings(model=first, head=first, context_window=10**7)
    (other,) = catalog.other_models(load(first).load_config, given, [second, first], [])
    assert (other.files.head_name, other.settings.context_window) == (None, None)
    with pytest.raises(OptionError, match="depth"):
        catalog.other_models(load(first).load_config, settings(depth=7), [second], [])
