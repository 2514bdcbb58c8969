"""The launches that make up a GEMM on a kernel back end."""

from importlib import import_module
from typing import Any

from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.parts.gemm.problem import problem_of
from octile.kernels.portable.second_pass import two_passes
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch


def _planner(backend: str) -> Any:
    """Imported on demand, because the interpreter cannot import Gluon code."""
    return import_module(f"octile.kernels.{backend}.gemm.plan")


def why_not(args: GemmArgs, backend: str, gpu: Gpu) -> str | None:
    return _planner(backend).objection(args, gpu)


def launches(args: GemmArgs, backend: str, gpu: Gpu) -> list[Launch]:
    planner = _planner(backend)
    if args.quant is None or args.quant.static or (why := planner.why_not_fused(args, gpu)) is None:
        return [planner.prepare(args, gpu)]
    out, quant, second = two_passes(args.out, args.quant, problem_of(args).first_pass_group, why, gpu, args.interleave)
    return [planner.prepare(args._replace(out=out, quant=quant), gpu), second]
