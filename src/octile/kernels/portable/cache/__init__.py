"""Rotating heads, and writing them to a paged cache."""
