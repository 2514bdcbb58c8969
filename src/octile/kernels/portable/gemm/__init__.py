"""GEMM in plain Triton, for every dtype, stride and alignment."""
