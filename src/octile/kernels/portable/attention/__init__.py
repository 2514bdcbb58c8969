"""Attention in plain Triton, and its two helper kernels, which the Hopper back end uses too."""
