"""The terminal interface of `mtplx run` and `mtplx chat`. MLX is not imported."""
