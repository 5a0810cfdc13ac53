"""Metal kernels, each beside its plain-MLX reference, and the gate that they must pass."""
