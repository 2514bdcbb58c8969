"""The grouped GEMM for Hopper."""
