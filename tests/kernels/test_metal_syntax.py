"""The clang check that the emulator runs on every Metal kernel which a test launches."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

import mtplx
from tests.support import metal_emulator

SOURCES = Path(mtplx.__file__).parent / "kernels/metal"

HEADER = """
struct Scaler {
  float factor;
  float apply(thread const float& value) const thread { return value * factor; }
};
"""
KERNEL = """
threadgroup float staged[32];
threadgroup float* slot = staged + thread_index_in_simdgroup;
const device T* row = x;
const constant float* setting = factor;
const Scaler scaler = {setting[0]};
const float value = static_cast<float>(row[thread_index_in_simdgroup]);
*slot = scaler.apply(value) + thread_index_in_simdgroup;
y[thread_index_in_simdgroup] = static_cast<T>(*slot);
"""


@pytest.fixture
def run_kernel():
    if mx.metal.is_available():
        pytest.skip("the Metal compiler itself checks the kernels here")
    if not metal_emulator.find_clang():
        pytest.skip("needs clang 17 or newer")

    def run(source, dtype=mx.bfloat16):
        kernel = metal_emulator.metal_kernel("scale", ["x", "factor"], ["y"], source, HEADER)
        # MLX puts an input of fewer than eight elements in the constant address space.
        (y,) = kernel(
            inputs=[mx.arange(32).astype(dtype), mx.array([2.0])],
            template=[("T", dtype)],
            grid=(32, 1, 1),
            threadgroup=(32, 1, 1),
            output_shapes=[(32,)],
            output_dtypes=[dtype],
        )
        return y.tolist()

    return run


def test_a_correct_kernel_passes_and_runs(run_kernel):
    assert run_kernel(KERNEL) == [3 * i for i in range(32)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("const device T* row", "const constant T* row"),
        ("const device T* row", "const thread T* row"),
        ("const constant float* setting", "const device float* setting"),
        ("threadgroup float* slot", "device float* slot"),
        ("threadgroup float* slot", "float* slot"),
    ],
)
def test_a_pointer_in_the_wrong_address_space_is_refused(run_kernel, old, new):
    with pytest.raises(RuntimeError, match="error: cannot initialize a variable of type"):
        run_kernel(KERNEL.replace(old, new))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_implicit_narrowing_is_refused(run_kernel, dtype):
    with pytest.raises(RuntimeError, match="error: implicit conversion loses floating-point"):
        run_kernel(KERNEL.replace("static_cast<T>(*slot)", "*slot"), dtype)


def unmarked_member_functions(source):
    """Names of member functions that lack `thread`, which C++ compilers cannot check for."""
    structs = "".join(re.findall(r"(?ms)^struct .*?^};", source))
    return re.findall(r"(?m)^  (?![ /]|static )[^(;\n]*?(\w+)\([^)]*\)(?: const)? \{", structs)


def test_member_functions_are_marked_thread():
    sources = "\n".join(path.read_text() for path in SOURCES.glob("*.metal"))
    assert unmarked_member_functions(sources) == []
    assert "sum" in unmarked_member_functions(sources.replace(" thread {", " {"))
