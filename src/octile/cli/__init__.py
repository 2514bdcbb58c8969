"""The `octile` command."""

import typer

from octile.cli import _accuracy, _bench, _demo, _embeddings

__all__ = ["app"]

app = typer.Typer(
    help="Fused attention and GEMM kernels for transformer inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(_demo.demo)
_bench.app.command()(_embeddings.embeddings)
_bench.app.command()(_accuracy.accuracy)
app.add_typer(_bench.app, name="bench")
