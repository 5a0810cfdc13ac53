"""Devices, samplers and kernels: stock MLX, and our own for Metal and for CPUs."""
