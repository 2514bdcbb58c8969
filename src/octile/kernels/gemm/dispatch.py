"""The launches that make up a GEMM on a kernel back end."""

from types import ModuleType

from octile.kernels.common.second_pass import two_passes
from octile.kernels.gemm import gemm_triton
from octile.kernels.gemm.arguments import GemmArgs
from octile.kernels.gemm.problem import problem_of
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch


def _planner(backend: str) -> ModuleType:
    if backend != "hopper":
        return gemm_triton

    from octile.kernels.gemm.sm90 import plan  # only now, because the interpreter cannot import Gluon code

    return plan


def why_not(args: GemmArgs, backend: str, gpu: Gpu) -> str | None:
    return _planner(backend).cannot_implement(args, gpu)


def launches(args: GemmArgs, backend: str, gpu: Gpu) -> list[Launch]:
    planner = _planner(backend)
    if args.quant is None or args.quant.static or (why := planner.why_not_fused(args, gpu)) is None:
        return [planner.prepare(args, gpu)]
    out, quant, second = two_passes(args.out, args.quant, problem_of(args).first_pass_group, why, gpu, args.interleave)
    return [planner.prepare(args._replace(out=out, quant=quant), gpu), second]
