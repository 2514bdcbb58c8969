"""The GEMM kernels, and the parts that they share."""
