"""`octile build`: compile a kernel pack."""

import importlib.util
import os
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from octile.bench import _SUITES
from octile.bench._presets import PRESETS
from octile.cli._terminal import fail, stdout, warn, with_progress, working
from octile.operands.checks import check_choice
from octile.runtime.compile.sources import source_hash
from octile.runtime.gpu import NAMED, Gpu, is_interpreting, named_gpu
from octile.runtime.packs.pack import check_destination, new_entry, write_pack

if TYPE_CHECKING:
    from octile.runtime.packs.requests import CompileRequest

_PRESET_NAMES = (*PRESETS, "all", "benchmarks")
_MOST_JOBS = 16  # by default; each takes most of a gigabyte


def _repeated(flag: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} May be repeated.", show_default=False, **limits)


def build(
    out: Annotated[Path, typer.Argument(help="The pack's folder: a new one, an empty one, or a pack to replace.")],
    archs: Annotated[list[str], _repeated("--arch", "ARCH", f"One of: {', '.join(NAMED)}.")],
    presets: Annotated[list[str] | None, _repeated("--preset", "NAME", f"One of: {', '.join(_PRESET_NAMES)}.")] = None,
    traces: Annotated[list[Path] | None, _repeated("--trace", "FILE", "What trace()'s save wrote.")] = None,
    processors: Annotated[
        list[int] | None, _repeated("--processors", "N", "Plan presets for a card of this size.", min=1)
    ] = None,
    modules: Annotated[list[str] | None, _repeated("--import", "MODULE", "Defines hooks that a trace names.")] = None,
    skip_hooks: Annotated[
        bool, typer.Option("--skip-hooks", help="Leave out kernels whose hooks are unknown.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes that compile; by default one a core.")] = None,
) -> None:
    """Compile a kernel pack from presets or from saved traces. No GPU is needed."""
    if not presets and not traces:
        fail(f"name what to build: --preset ({', '.join(_PRESET_NAMES)}) or --trace FILE")
    if importlib.util.find_spec("triton") is None or is_interpreting():
        fail("building needs Triton to be installed, and TRITON_INTERPRET to be unset")

    import triton

    from octile.runtime.compile import builder
    from octile.runtime.packs.requests import distinct

    try:
        gpus, imports = _cards(archs, processors or []), tuple(modules or ())
        for preset in presets or ():
            check_choice("--preset", preset, _PRESET_NAMES)
        check_destination(out)
        orders = _with_known_hooks(_traced(traces or [], archs), imports, skip_hooks)
        with working("Planning"):
            orders = distinct([*orders, *(order for gpu in gpus for order in _of_presets(presets or [], gpu))])
        _check_each_arch(orders, archs)
        with closing(builder.build(orders, imports, jobs or _default_jobs())) as built:
            binaries = {order.key: binary for order, binary in with_progress(built, "Compiling", len(orders))}
        kernels = [(order, binaries[order.key]) for order in sorted(orders, key=lambda order: (order.arch, order.name))]
        release = triton.__version__
        write_pack(out, [(new_entry(o.name, o.key, o.arch, o.recipe, code, release), code) for o, code in kernels])
    except (ValueError, builder.BuildError) as error:
        fail(error)
    counts = ", ".join(f"{count} for {arch}" for arch, count in Counter(order.arch for order in orders).items())
    stdout.print(f"Wrote {out} with Triton {release}. Kernels: {counts}", soft_wrap=True)


def _cards(archs: list[str], processors: list[int]) -> list[Gpu]:
    usual = map(named_gpu, dict.fromkeys(archs))
    return [gpu._replace(sms=count) for gpu in usual for count in processors or [gpu.sms]]


def _default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_JOBS)


def _of_presets(names: list[str], gpu: Gpu) -> "list[CompileRequest]":
    from octile.bench._planned import plan_preset, plan_suites

    chosen = [name for name in PRESETS if name in names or "all" in names]
    orders = [order for name in chosen for _, needed in plan_preset(name, gpu) for order in needed]
    return orders + plan_suites(_SUITES, gpu) if "benchmarks" in names else orders


def _traced(paths: list[Path], archs: list[str]) -> "list[CompileRequest]":
    from octile.runtime.packs.requests import read_orders

    orders = []
    for path in paths:
        recorded = read_orders(path)
        usable = [order for order in recorded if order.arch in archs]
        if others := ", ".join(sorted({order.arch for order in recorded} - {*archs})):
            fact = f"{path} has kernels for {others}, which --arch does not name, and they build for no other GPU"
            (warn if usable else fail)(fact)
        if any(order.source_hash != source_hash() for order in usable):
            warn(f"{path} was saved by another version of Octile, which may pick other kernels; record it again")
        orders += usable
    return orders


def _check_each_arch(orders: "list[CompileRequest]", archs: list[str]) -> None:
    if bare := [arch for arch in archs if all(order.arch != arch for order in orders)]:
        fail(f"there is nothing to build for {', '.join(bare)}: a trace builds only for the GPU that it was made for")


def _with_known_hooks(orders: "list[CompileRequest]", modules: tuple[str, ...], skip: bool) -> "list[CompileRequest]":
    from octile.runtime.compile.builder import hooks_of
    from octile.runtime.compile.spec import hooks_in

    if modules:
        sys.path.append(os.getcwd())
    try:
        hooks = hooks_of(modules)
    except Exception as error:  # a user's module may raise anything
        fail(f"cannot import {', '.join(modules)}: {error!r}")
    known = []
    for order in orders:
        if unknown := ", ".join(name for name, digest in hooks_in(order.recipe) if digest not in hooks):
            fact = f"{order.name} has the hook {unknown}, and no module named by --import defines it as it was traced"
            warn(f"{fact}; it is left out") if skip else fail(f"{fact}; name its module, or pass --skip-hooks")
        else:
            known.append(order)
    return known
