"""The server's own settings, from flags, variables and the config file."""

import httpx

from mtplx.commands.serve import server_settings
from mtplx.settings.config_file import store_profile
from mtplx.settings.profiles import Profile
from tests.support.scripted import server_process


def test_flags_come_before_variables_and_the_config_file(config, monkeypatch):
    config.write_text('port = 8622\napi_key = "file"\ndisk_cache = "OFF"\nallowed_host = "a, b"')
    stored = server_settings({})
    assert (stored.port, stored.disk_cache, stored.allowed_host) == (8622, 0, ("a", "b"))
    assert (stored.host, stored.parallel, stored.max_queue) == ("127.0.0.1", 4, 32)
    monkeypatch.setenv("MTPLX_API_KEY", "variable")
    assert server_settings({}).api_key.get_secret_value() == "variable"
    flagged = server_settings({"port": "0", "api_key": "flag"})
    assert (flagged.port, flagged.api_key.get_secret_value()) == (0, "flag")


def test_a_blank_key_stops_the_server_and_no_other_command(cli, checkpoint, monkeypatch):
    assert "--api-key is empty" in cli("serve", "--api-key", "", code=1).stderr
    monkeypatch.setenv("MTPLX_API_KEY", " ")
    assert "MTPLX_API_KEY is empty" in cli("serve", code=1).stderr
    cli("inspect", checkpoint())


def test_the_server_follows_the_config_file(config, checkpoint, llama):
    config.write_text(
        'api_key = "sk-31415926"\nallowed_origin = "http://App.test/"\ndisk_cache = "off"'
    )
    store_profile(config, Profile(setup=llama.setup, depth=1, gated_depth=6))
    with server_process("--model", checkpoint()) as server:
        health = httpx.get(f"{server.url}/health").json()
        assert (health["generation_mode"], health["depth"]) == ("auto", 6)
        assert httpx.get(f"{server.url}/stats").status_code == 401
        headers = {"x-api-key": "sk-31415926", "origin": "http://app.test"}
        stats = httpx.get(f"{server.url}/stats", headers=headers)
        assert stats.status_code == 200
    assert "31415926" not in stats.text + "".join(server.log)
