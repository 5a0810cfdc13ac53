"""C++ kernels for Linux CPUs, and the backend that puts them into a model."""
