"""Triton kernels for NVIDIA from sm_80, for AMD and for the interpreter."""
