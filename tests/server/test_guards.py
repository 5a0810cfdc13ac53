"""API keys, hosts, origins and the size of a body."""

import socket

import httpx
import pytest

from tests.support.requests import KEY

pytestmark = pytest.mark.xdist_group("server")


def test_a_huge_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(
            f"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: 99999999\r\n\r\n".encode()
        )
        assert b" 413 " in connection.recv(4096)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": f"bearer {KEY}"}, 200),
        ({"x-api-key": KEY, "Host": "host.docker.internal:8000"}, 200),
        ({"x-api-key": KEY, "Host": "rebound.example"}, 403),
        ({"x-api-key": KEY, "Origin": "http://other.example"}, 403),
        ({"x-api-key": KEY, "Origin": "null"}, 403),
        ({"x-api-key": KEY, "Origin": "http://app.example"}, 200),
    ],
)
def test_guards(server, headers, status):
    response = httpx.get(f"{server.url}/v1/models", headers=headers)
    assert response.status_code == status
    assert ("access-control-allow-origin" in response.headers) == (
        headers.get("Origin") == "http://app.example"
    )


ALLOWED_ORIGINS = [
    *("http://localhost", "https://localhost:5173", "http://127.0.0.1:3000", "http://[::1]:8080"),
    *("http://127.0.0.2", "http://tauri.localhost", "https://tauri.localhost", "tauri://localhost"),
    *("app://obsidian.md", "app://.", "file://", "vscode-file://vscode-app"),
    *("vscode-webview://1fk3a0e", "http://app.example"),
]
REFUSED_ORIGINS = [
    *("null", "", "https://other.example", "http://192.168.1.2", "http://0.0.0.0", "localhost"),
    *("http://localhost.evil.example", "http://127.0.0.1.evil.example", "http://notlocalhost"),
    *("http://localhost@evil.example", "http://localhost:80@evil.example", "http://[::2]"),
    *("http://tauri.localhost.evil.example", "http://taurixlocalhost", "https://app.example"),
    *("https://evil.example/app://", "webapp://x", "ftp://localhost", "chrome-extension://abc"),
]


@pytest.mark.parametrize("origin", ALLOWED_ORIGINS + REFUSED_ORIGINS)
def test_a_request_and_its_preflight_agree_on_an_origin(server, http, origin):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
        "Access-Control-Request-Private-Network": "true",
    }
    without_key = httpx.Request("OPTIONS", f"{server.url}/api/chat", headers=asked)
    without_key.headers["Origin"] = origin
    expected = (200, origin) if origin in ALLOWED_ORIGINS else (403, None)
    for response in (http.send(without_key), http.get("/v1/models", headers={"Origin": origin})):
        allowed = response.headers.get("access-control-allow-origin")
        assert (response.status_code, allowed) == expected
