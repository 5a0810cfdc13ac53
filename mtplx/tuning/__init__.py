"""The tuner, the doctor, and the interleaved timing that they share with the benchmarks."""
