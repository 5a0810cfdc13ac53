"""Packs, and downloads from a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

import mtplx
from mtplx.machine import GIB, Machine
from mtplx.models.files.packs import all_packs, default_pack, find_pack
from mtplx.models.locate import locate
from tests.support import tiny

COMMIT = "a" * 40


def mac(chip, memory):
    return Machine(
        chip, memory * GIB, int(memory * GIB * (0.75 if memory > 32 else 2 / 3)), metal=True
    )


@pytest.mark.parametrize(
    ("machine", "pack"),
    [
        (mac("Apple M4 Max", 64), "qwen-3.8-27b"),
        (mac("Apple M3 Pro", 36), "qwen-3.8-27b"),
        (mac("Apple M1 Max", 32), "qwen-3.8-27b-bare"),
        (mac("Apple M4", 16), "qwen-3.5-9b"),
        (mac("Apple M1", 8), "qwen-3.5-4b"),
        (Machine("x86", 512 * GIB, 512 * GIB), "smollm2-360m"),
    ],
)
def test_the_default_is_the_best_pack_that_fits(machine, pack):
    assert default_pack(machine).name == pack


def test_packs_and_their_builds():
    pack = find_pack("Qwen-3.8B")
    assert pack.trunk(mac("Apple M2 Max", 64)) == pack.trunk(mac("Apple M3", 64)) + "-FP16"
    assert {pack.file.mtp_depth_max for pack in all_packs()} == {3}
    with pytest.raises(mtplx.ModelError, match="Did you mean smollm2-135m"):
        find_pack("smolm2-135m")


def test_a_pack_folder_reads_as_people_save_it(tmp_path, checkpoint):
    text = f'Trunk = "{checkpoint()}"\r\nMTP-Depth-Max = "2"\r\nquantize = 4\r\n[Sampling]\r\nTop-K = 5\r\n'
    (tmp_path / "pack.toml").write_text(text, encoding="utf-16", newline="")
    model = mtplx.load(tmp_path)
    assert (model.files.depth_max, model.files.bits, model.options().sampling.top_k) == (
        2,
        4,
        5,
    )
    for line, cause in {
        "trunc = 1": "Did you mean trunk",
        "format = 2": "format 2",
        "": "trunk: Field required",
    }.items():
        (tmp_path / "pack.toml").write_text(line)
        with pytest.raises(mtplx.ConfigError, match=cause):
            mtplx.load(tmp_path)


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/gated" in path:
            return self.reply(403, X_Error_Code="GatedRepo")
        if "me/tiny" not in path:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            return self.reply(200, listing)
        if path.startswith("/api/"):
            return self.reply(200, {"id": "me/tiny", "sha": COMMIT})
        name = path.split("/", 5)[5]
        if name in self.server.broken:
            return self.reply(403)
        if self.command == "GET":
            self.server.fetched.append(name)
        return self.reply(
            200,
            files[name],
            ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"',
            X_Repo_Commit=COMMIT,
        )

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (config, trunk), _ = tiny.parts("qwen3_5")
    head = {name: trunk.pop(name) for name in list(trunk) if name.startswith("mtp.")}
    source = tiny.save_tokenizer(tiny.save(tmp_path / "source", config, trunk))
    tiny.save(source, None, head, file="mtp.safetensors")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in source.iterdir()} | {"own.py": b"1"}
    server.fetched, server.broken, server.source = [], [], source
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint),
    )
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    yield server
    server.shutdown()
    server.server_close()


def test_pull_resumes_brings_the_head_and_then_works_offline(hub, cli, monkeypatch):
    hub.broken.append("mtp.safetensors")
    assert "me/tiny" in cli("pull", "me/tiny", code=1).stderr
    hub.broken.clear()
    pulled = cli("pull", "me/tiny", "--json")
    assert json.loads(pulled.stdout)["head"] == "draft-mtp"
    assert "Downloading me/tiny" in pulled.stderr
    assert sorted(hub.fetched) == sorted(hub.files.keys() - {"own.py"})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert mtplx.load("me/tiny").files.head
    assert "HF_HUB_OFFLINE" in cli("pull", "me/other", code=1).stderr


def test_refusals_are_explained(hub, cli):
    assert "Accept its terms" in cli("pull", "me/gated", code=1).stderr
    assert "Check the spelling" in cli("run", "hi", "--model", "me/absent", code=1).stderr
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in cli("pull", "me/tiny", code=1).stderr


def test_what_will_not_fit_is_not_downloaded(hub):
    with pytest.raises(mtplx.ModelError, match=r"needs at least 20\.3 GiB"):
        locate(find_pack("qwen-3.8b"), mac("Apple M4", 16))
    with pytest.raises(mtplx.ModelError, match="needs at least"):
        locate(find_pack("me/tiny"), Machine("small", GIB, GIB))
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize("place", [".lmstudio/models/me/tiny", ".mtplx/models/me--tiny"])
def test_other_programs_weights_are_used_where_they_lie(hub, tmp_path, place):
    folder = tmp_path / "home" / place
    folder.parent.mkdir(parents=True)
    hub.source.rename(folder)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert mtplx.load("me/tiny").files.checkpoint.folder == folder
    assert before == {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert hub.fetched == []


def test_another_librarys_cache_works_offline(hub, monkeypatch):
    hub.files["results.json"] = b"{}"
    huggingface_hub.snapshot_download("me/tiny", ignore_patterns="results.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert mtplx.load("me/tiny").files.head
