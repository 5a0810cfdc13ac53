import pytest

from tests.support.simulated_time import SimulatedTime


@pytest.fixture
def simulated(monkeypatch):
    return SimulatedTime().install(monkeypatch)
