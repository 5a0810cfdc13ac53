import functools

import pytest

from mtplx.kernels.device import Device
from mtplx.kernels.platform import stock_platform
from tests.support.models import load


@pytest.fixture(scope="session")
def stock(checkpoint):
    """Models on stock MLX operations, loaded once. By default, rounds overlap as on a Mac."""

    @functools.cache
    def get(family, dtype, overlaps):
        return load(checkpoint(family, dtype), stock_platform(Device(is_asynchronous=overlaps)))

    return lambda family="qwen3_5", dtype="float32", overlaps=True: get(family, dtype, overlaps)


@pytest.fixture(scope="session", params=["kernels", "mac"])
def model(request, llama, stock):
    """This machine's fastest platform, and a hybrid Qwen as a Mac would run it. Both are float32,
    where the rounding of a pass is far too small to change a token."""
    return llama if request.param == "kernels" else stock()


@pytest.fixture(scope="session")
def bfloat16(stock):
    """The hybrid Qwen in a Mac's own type. Compare its replies under `WIDE_MARGINS`."""
    return stock(dtype="bfloat16")
