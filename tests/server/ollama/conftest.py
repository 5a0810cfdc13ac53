import ollama
import pytest

from tests.support.requests import KEY


@pytest.fixture
def client(server):
    with ollama.Client(
        server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60
    ) as client:
        yield client
