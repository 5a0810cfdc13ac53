"""The heavy operations of training, on stock MLX. A backend may have faster ones."""

from typing import Any

import mlx.core as mx


class Training:
    def matmul(
        self, a: mx.array, b: mx.array, transposed: tuple[bool, bool] = (False, False)
    ) -> mx.array:
        """Both sides have the same leading axes."""
        a, b = (x.swapaxes(-1, -2) if t else x for x, t in zip((a, b), transposed, strict=True))
        return a @ b

    def softmax(self, x: mx.array) -> mx.array:
        return mx.softmax(x, axis=-1)

    def adapt(self, module: Any) -> None:
        """Make a float32 module quick to differentiate, with the same parameters."""
