"""Metal kernels, each beside the stock MLX reference that it must match."""
