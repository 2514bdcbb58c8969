"""Attention in plain Triton, and its helper kernels, which the Hopper back end uses too."""
