"""The `octile` command."""

import typer

from octile.cli import (
    _accuracy,
    _bench,
    _bench_packs,
    _bench_vllm,
    _build,
    _chart,
    _demo,
    _doctor,
    _embed,
    _embeddings,
    _eval,
    _kernels,
    _run,
)
from octile.cli._program import Program

__all__ = ["app"]

app = typer.Typer(
    cls=Program,
    help="Fused attention and GEMM kernels for transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(_demo.demo)
app.command()(_embed.embed)
app.command()(_run.generate)
app.command()(_run.quantize)
app.command()(_doctor.doctor)
app.command()(_build.build)
app.command()(_kernels.kernels)
_bench.app.command()(_bench_vllm.vllm)
_bench.app.command()(_bench_packs.pack)
_bench.app.command()(_bench_packs.start)
_bench.app.command()(_embeddings.embeddings)
_bench.app.command()(_accuracy.accuracy)
_bench.app.command()(_chart.chart)
app.add_typer(_eval.app, name="eval")
app.add_typer(_bench.app, name="bench")
