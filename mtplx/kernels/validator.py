"""No kernel's result is used before it has matched its reference on this device."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

log = logging.getLogger(__name__)

# Root-mean-square error as a share of the reference's. References round after every operation.
TOLERANCES = {mx.float32: 2e-3, mx.float16: 1e-2, mx.bfloat16: 4e-2}
WORST_OVER_TYPICAL = 4  # for the largest error, as a share of the largest value

Form = Callable[..., list[mx.array]]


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


class KernelValidator:
    def __init__(self) -> None:
        self.unused: set[str] = set()  # by choice: they lost a race, or the user said so
        self.failures: dict[str, str] = {}
        self.passed: Counter[str] = Counter()  # how many cases of each kernel
        self._proven: set[Hashable] = set()

    def is_on(self, name: str) -> bool:
        return name not in self.unused and name not in self.failures

    def run(
        self, name: str, case: Hashable, kernel: Form, reference: Form, *arguments: Any
    ) -> list[mx.array]:
        """`case` is all that selects a path in the kernel: shapes, types and switches. The first
        call of each case runs both forms, on the model's own data."""
        if not self.is_on(name):
            return reference(*arguments)
        if (name, case) in self._proven:
            return kernel(*arguments)
        expected = reference(*arguments)
        mx.eval(expected)  # and so its inputs, which leaves any failure below to the kernel
        try:
            result = kernel(*arguments)
            mx.eval(result)
            fault = difference(result, expected)
        except (RuntimeError, ValueError) as error:
            fault = "did not compile or run: " + " ".join(str(error).split())[:300]
        if fault:
            self.failures[name] = fault
            log.warning("The %s kernel is turned off: it %s", name, fault)
            return expected
        self._proven.add((name, case))
        self.passed[name] += 1
        return result
