"""Compiles, caches and launches kernels. It knows nothing of what they compute."""
