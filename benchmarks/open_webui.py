"""Check that a real Open WebUI lists and chats through its Ollama and OpenAI connections.

Install open-webui in an environment of its own. Then run this where there is only loopback:

    unshare -n sh -c 'ip link set lo up && python benchmarks/open_webui.py PATH/TO/open-webui'
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

MODEL = "smollm2-135m"
CONNECTIONS = {f"{MODEL}:latest": "ollama", MODEL: "openai"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SERVER_PORT, WEBUI_PORT = 11434, 8080
SERVER_URL, WEBUI_URL = f"http://127.0.0.1:{SERVER_PORT}", f"http://127.0.0.1:{WEBUI_PORT}"
START_SECONDS = 400


@contextlib.contextmanager
def running(command: list[str], url: str, variables: dict[str, str]) -> Iterator[None]:
    """Run a server until the block ends. The block starts once its /health answers."""
    process = subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not start.")
            time.sleep(1)
        yield
    finally:
        process.terminate()
        process.wait()


def is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def both_servers(executable: str) -> Iterator[None]:
    serve = [sys.executable, "-m", "mtplx", "serve", "--model", MODEL, "--disk-cache", "off"]
    webui = [executable, "serve", "--host", "127.0.0.1", "--port", str(WEBUI_PORT)]
    with tempfile.TemporaryDirectory() as folder:
        server_variables = {
            "MTPLX_CONFIG": str(Path(folder, "config.toml")),
            "HF_HUB_OFFLINE": "1",
        }
        webui_variables = {
            "HOME": folder,
            "DATA_DIR": folder,
            "OFFLINE_MODE": "true",
            "WEBUI_AUTH": "false",
            "WEBUI_SECRET_KEY": os.urandom(32).hex(),
            "OLLAMA_BASE_URL": SERVER_URL,
            "OPENAI_API_BASE_URL": f"{SERVER_URL}/v1",
            "OPENAI_API_KEY": "unused",
        }
        with (
            running([*serve, "--port", str(SERVER_PORT)], SERVER_URL, server_variables),
            running(webui, WEBUI_URL, webui_variables),
        ):
            yield


def chat(webui: httpx.Client, model: str, stream: bool) -> str:
    parameters = {"temperature": 0, "max_tokens": 20}
    body = {"model": model, "messages": QUESTION, "stream": stream, "params": parameters}
    response = webui.post("/api/chat/completions", json=body).raise_for_status()
    if not stream:
        return str(response.json()["choices"][0]["message"]["content"])
    events = [line for line in response.text.splitlines() if line.startswith("data: {")]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def check(webui: httpx.Client) -> None:
    session = webui.post("/api/v1/auths/signin", json={"email": "", "password": ""})
    webui.headers["Authorization"] = f"Bearer {session.raise_for_status().json()['token']}"
    print("Open WebUI", webui.get("/api/version").json()["version"])
    owners = {model["id"]: model["owned_by"] for model in webui.get("/api/models").json()["data"]}
    print("Listed:", owners)
    assert owners.items() >= CONNECTIONS.items()
    replies = set()
    for model, connection in CONNECTIONS.items():
        for stream in (False, True):
            reply = chat(webui, model, stream)
            print(f"{connection}, stream={stream}: {reply!r}")
            replies.add(reply)
    assert len(replies) == 1 and "Paris" in replies.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", help="the open-webui program")
    executable = parser.parse_args().executable
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this in a network namespace that has only loopback. --help shows how.")
    with (
        both_servers(executable),
        httpx.Client(base_url=WEBUI_URL, timeout=120, trust_env=False) as webui,
    ):
        check(webui)


if __name__ == "__main__":
    main()
