"""Benchmarks: check every contender's result, race them on one GPU, and record the figures.

A suite is a module in `suites/` that builds a `Suite` of cases; listing it here makes it an `octile bench` command.
"""

from octile.bench.harness.report import Report, read_report
from octile.bench.suites import (
    backward,
    decode,
    encoder,
    features,
    fused,
    gemm,
    latent,
    launch,
    models,
    moe,
    prefill,
    prefill8,
    rows,
    serving,
    sparse,
    transformers,
)

__all__ = ["Report", "read_report"]

_SUITES = (
    prefill.SUITE,
    prefill8.SUITE,
    features.SUITE,
    backward.SUITE,
    decode.SUITE,
    serving.SUITE,
    latent.SUITE,
    sparse.SUITE,
    encoder.SUITE,
    gemm.SUITE,
    moe.SUITE,
    rows.SUITE,
    fused.SUITE,
    launch.SUITE,
    models.SUITE,
    transformers.SUITE,
)
