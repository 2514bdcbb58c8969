"""Attention for a few queries over many keys, at the speed of memory."""
