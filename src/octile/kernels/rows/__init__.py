"""The kernel behind `quantize` and the norms."""
