"""Quantization and normalization of rows: one kernel, which memory bounds on every GPU."""
