"""Attention for a few queries over many keys, in plain Triton."""
