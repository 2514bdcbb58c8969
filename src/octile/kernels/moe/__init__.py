"""Routing, grouped GEMM and the mixture-of-experts layer."""
