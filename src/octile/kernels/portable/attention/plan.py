"""Tile choices and arguments for the portable attention kernels."""

from functools import cache
from typing import NamedTuple

import torch
import triton

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.parts.attention.encoder import TILE_ROWS, WIDEST_HEAD, deal_of, encoder_work
from octile.kernels.parts.attention.lookup import in_pages, table_of
from octile.kernels.parts.attention.problem import Problem, has_column_major_v, problem_of
from octile.kernels.parts.attention.scales import varies
from octile.kernels.parts.attention.terms import Terms, terms_of
from octile.kernels.parts.attention.tiles import work_of
from octile.kernels.parts.attention.widen import wide_dtype
from octile.kernels.parts.strided import Strided, in_panels, is_aligned, strided
from octile.kernels.portable.attention.kernel import attention_kernel, encoder_kernel
from octile.kernels.portable.attention.output import results_of
from octile.kernels.portable.attention.tile import Config, Operands
from octile.runtime.arguments import Const, Int64
from octile.runtime.compile.compiler import ELEMENTS
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch


class _Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


# For heads of up to 64, 128, 256 and 512. Those for other NVIDIA GPUs fit in the 99 KB of sm_86, sm_89 and sm_120.
_SM_90 = _Tiling(64, 64, 4, 3), _Tiling(128, 128, 8, 3), _Tiling(128, 64, 8, 2), _Tiling(64, 32, 8, 2)
_OTHER_NVIDIA = _Tiling(128, 64, 4, 3), _Tiling(128, 64, 8, 2), _Tiling(64, 32, 8, 2), _Tiling(32, 16, 8, 2)
_AMD = _Tiling(128, 64, 4, 1), _Tiling(128, 64, 4, 1), _Tiling(64, 32, 4, 1), _Tiling(32, 16, 4, 1)
_FP32 = _Tiling(32, 32, 4, 1), _Tiling(32, 32, 8, 1), _Tiling(32, 16, 8, 1), _Tiling(16, 16, 8, 1)  # no tensor cores
_ENCODER = _Tiling(TILE_ROWS, 64, 4, 2)
_NARROWEST = 16  # that `dot` takes, and twice that in 8 bits


def _tiling(problem: Problem, width: int, encoder: bool, gpu: Gpu) -> _Tiling:
    if torch.float32 in problem.dtypes:
        return _FP32[(width // 128).bit_length()]
    by_gpu = _AMD if gpu.platform == "hip" else _SM_90 if gpu.arch == 90 else _OTHER_NVIDIA
    tiling = _ENCODER if encoder and width <= WIDEST_HEAD else by_gpu[(width // 128).bit_length()]
    if problem.bytes_by_score and tiling.stages > 1:  # Triton gives those loads stages in shared memory too
        tiling = tiling._replace(block_n=max(tiling.block_n // 2, _NARROWEST), stages=2)
    return tiling._replace(block_n=max(tiling.block_n, 2 * _NARROWEST)) if problem.int8_probs else tiling


def padded_dims(problem: Problem) -> list[int]:
    narrowest = _NARROWEST * (2 if problem.dtypes[0].itemsize == 1 else 1)
    return [max(triton.next_power_of_2(dim), narrowest) for dim in (problem.dim, problem.v_dim)]


@cache
def choose(problem: Problem, family: str, gpu: Gpu) -> Kernel:
    encoder, padded = family.startswith("encoder"), padded_dims(problem)
    block_m, block_n, warps, stages = _tiling(problem, max(padded), encoder, gpu)
    early = encoder and gpu.arch == 90
    sizes = block_m, block_n, problem.dim, problem.v_dim, *padded
    config = Config._make((*sizes, gpu.platform == "cuda", early))
    kernel = encoder_kernel if encoder else attention_kernel
    return Kernel(problem.kernel_name(family, block_m, block_n), kernel, config, warps, stages, pdl=early)


def _weights_dtype(args: AttentionArgs, gpu: Gpu) -> torch.dtype:
    """Every float holds V's codes exactly. fp16 is the more precise, but has no range for weights that carry scales."""
    dtype = next((x.dtype for x in (args.v, args.q) if x.itemsize > 1), torch.float16)
    by_token = varies(args.scales.v, 2) or (args.pages is not None and args.pages.v_scale is not None)
    return wide_dtype(gpu) if by_token and dtype == torch.float16 else dtype


def operands_of(args: AttentionArgs, gpu: Gpu) -> Operands:
    tensors: list[Strided | None]
    if args.panels is not None:
        tensors = list(map(in_panels, args.panels[:3]))
    elif args.pages is not None:
        tensors = [strided(args.q, is_aligned(args.q)), in_pages(args.pages.k), in_pages(args.pages.v)]
    else:
        aligned = is_aligned(args.q) and is_aligned(args.k)
        tensors = [strided(args.q, aligned), strided(args.k, aligned), _values(args, aligned)]
    unit = args.probs_scale if args.int8_probs else None
    return Operands._make((*tensors, table_of(args), unit, Const(ELEMENTS[_weights_dtype(args, gpu)])))


def _values(args: AttentionArgs, aligned: bool) -> Strided | None:
    if has_column_major_v(args):  # so that neighbouring threads take neighbouring keys
        batch, head, _, column = map(Int64, args.v.stride())
        return Strided(args.v, batch, head, Const(1), column)
    return strided(args.v, aligned and is_aligned(args.v))


def _terms(args: AttentionArgs, gpu: Gpu) -> Terms:
    return terms_of(args, gpu, None if args.int8_probs else args.probs_scale)


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    plan = choose(problem_of(args), "attention_portable", gpu)
    work = work_of(args, gpu, plan.config.block_m)
    return [Launch(plan, work.items, (operands_of(args, gpu), results_of(args), work, _terms(args, gpu)))]


def prepare_encoder(args: AttentionArgs, fill_padding: bool, gpu: Gpu) -> list[Launch]:
    deal, programs, form = deal_of(args, fill_padding, gpu)
    plan = choose(problem_of(args), f"encoder_portable_{form}", gpu)
    arguments = operands_of(args, gpu), results_of(args), encoder_work(args, gpu), _terms(args, gpu), deal
    return [Launch(plan, programs, arguments)]
