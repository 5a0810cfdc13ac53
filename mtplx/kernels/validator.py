"""No kernel's result is used before it has matched its reference on this device."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import mlx.core as mx

from mtplx.kernels.interface import ArrayFunction, arrays_in

log = logging.getLogger(__name__)

# Root-mean-square error as a share of the reference's. References round after every operation.
TOLERANCES = {mx.float32: 2e-3, mx.float16: 1e-2, mx.bfloat16: 4e-2}
WORST_OVER_TYPICAL = 4  # for the largest error, as a share of the largest value
TRACE_TOLERANCE = 0.5

Result = TypeVar("Result")
Comparison = Callable[[list[mx.array], list[mx.array]], str | None]


def difference(ours: list[mx.array], theirs: list[mx.array]) -> str | None:
    """How two results differ, if by more than the rounding of the narrowest type among them."""
    tolerance = max(TOLERANCES.get(array.dtype, 0.0) for array in theirs)
    for a, b in zip(ours, theirs, strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"gave {a.dtype} {a.shape} for {b.dtype} {b.shape}"
        if b.dtype not in TOLERANCES:
            if not mx.array_equal(a, b):
                return "chose other tokens than its reference"
            continue
        error, size = mx.abs(a.astype(mx.float32) - b), mx.abs(b.astype(mx.float32))
        typical = mx.linalg.norm(error) <= tolerance * mx.linalg.norm(size)
        if not typical & (error.max() <= WORST_OVER_TYPICAL * tolerance * size.max()):
            return f"differs from its reference by up to {float(error.max()):.3g}"
    return None


def gross_difference(ours: list[mx.array], theirs: list[mx.array]) -> str | None:
    """How a compiled function differs from the plain one, if by far more than rounding can cause.

    Fused operations may round differently in the last bit. That is enough to pick another expert
    or another candidate token, so a close comparison would reject good traces.
    """
    for a, b in zip(ours, theirs, strict=True):
        if b.dtype in TOLERANCES:
            a, b = a.astype(mx.float32), b.astype(mx.float32)
            if not mx.linalg.norm(a - b) <= TRACE_TOLERANCE * mx.linalg.norm(b):
                return "gave other values than the plain function"
    return None


class KernelValidator:
    """Runs a kernel beside its reference the first time that it meets each case."""

    def __init__(self) -> None:
        self.disabled: frozenset[str] = frozenset()  # by choice, as opposed to failure
        self.failures: dict[str, str] = {}
        self.passed: Counter[str] = Counter()  # how many cases of each kernel
        self._validated: set[Hashable] = set()

    def is_on(self, name: str) -> bool:
        return name not in self.disabled and name not in self.failures

    def run(
        self,
        name: str,
        case: Hashable,
        kernel: ArrayFunction,
        reference: ArrayFunction,
        *arguments: Any,
    ) -> list[mx.array]:
        """`case` is all that selects a path in the kernel: shapes, types and switches."""
        if not self.is_on(name):
            return reference(*arguments)
        if (name, case) in self._validated:
            return kernel(*arguments)
        result = self._check(name, kernel, reference, arguments, difference)
        self._validated.add((name, case))
        return result

    def run_trace(
        self, trace: Callable[..., Any], function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Run a function's first trace beside the function itself."""
        return self._check("compile", trace, function, arguments, gross_difference)

    def _check(
        self,
        name: str,
        kernel: Callable[..., Result],
        reference: Callable[..., Result],
        arguments: tuple[Any, ...],
        compare: Comparison,
    ) -> Result:
        """The kernel's result if it is right. Otherwise it is turned off, for the reference's."""
        expected = reference(*arguments)
        mx.eval(expected)  # and so its inputs, which leaves any failure below to the kernel
        try:
            result = kernel(*arguments)
            mx.eval(result)
            fault = compare(arrays_in(result), arrays_in(expected))
        except (RuntimeError, ValueError) as error:
            fault = "did not compile or run: " + " ".join(str(error).split())[:300]
        if fault:
            self.failures[name] = fault
            log.warning("The %s kernel is turned off: it %s", name, fault)
            return expected
        self.passed[name] += 1
        return result
