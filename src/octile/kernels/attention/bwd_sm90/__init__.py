"""Attention's backward pass on Hopper. Start with `kernel.py`."""
