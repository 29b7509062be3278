"""Decoding on a CPU: a traced forward pass, replayed by kernels that Numba compiles."""
