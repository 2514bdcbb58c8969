"""Benchmarks: check every contender's result, race them on one GPU, and record the figures.

A suite is one module that builds a `Suite` out of cases; listing it here makes it an `octile bench` command.
"""

from octile.bench import (
    _decode,
    _encoder,
    _features,
    _fused,
    _gemm,
    _launch,
    _models,
    _prefill,
    _prefill8,
    _rows,
    _transformers,
)
from octile.bench._report import Report, read_report

__all__ = ["Report", "read_report"]

_SUITES = (
    _prefill.SUITE,
    _prefill8.SUITE,
    _features.SUITE,
    _decode.SUITE,
    _encoder.SUITE,
    _gemm.SUITE,
    _rows.SUITE,
    _fused.SUITE,
    _launch.SUITE,
    _models.SUITE,
    _transformers.SUITE,
)
