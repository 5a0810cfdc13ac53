"""Makes the CPU MLX's default device. Python runs it at startup if its folder is on PYTHONPATH."""

import mlx.core as mx

mx.set_default_device(mx.cpu)
