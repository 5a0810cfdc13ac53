"""C++ kernels for Linux CPUs, with the device, sampler and registry that use them."""
