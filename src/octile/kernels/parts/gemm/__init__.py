"""The parts of GEMM: the order of tiles, scales, split-K, the epilogue and the cost model."""
