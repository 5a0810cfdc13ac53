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
