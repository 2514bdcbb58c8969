"""The host side of Hopper's latent kernel: which calls it takes, and its launches."""

from functools import cache

import torch

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.epilogue import results_of
from octile.kernels.attention.fwd_sm90.plan import why_not_hooks
from octile.kernels.attention.latent_kv import as_scheduled, mods_of, operands_of, prefill_launch, stored_rows
from octile.kernels.attention.latent_sm90 import skinny
from octile.kernels.attention.latent_sm90.config import CHUNK, Config
from octile.kernels.attention.latent_sm90.kernel import latent_decode_kernel, latent_prefill_kernel
from octile.kernels.attention.problem import Problem, most_queries, problem_of
from octile.kernels.attention.scales import varies
from octile.kernels.attention.split_kv import decode_launch
from octile.kernels.common.strided import is_aligned
from octile.kernels.sm90.wgmma import ROWS
from octile.operands.latent_tensors import LatentTensors
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed, smaller

_V_DIMS = 128, 256, 512
_KEYS = 64
_SKINNY_ROWS = 16  # of tokens × heads. Two such tiles take longer than one of 64 rows
_SKINNY_EACH = 2  # CTAs on an SM
_LAUNCH_REGISTERS = 168  # an SM's, over three warpgroups. The producer gets what the other two leave
_REGISTERS = {2: (232, 192), 1: (208, 160)}  # of the leader and of the follower, by the bytes in one of `kv`'s values


def cannot_implement(args: AttentionArgs) -> str | None:
    if args.q.dtype not in (torch.half, torch.bfloat16):
        return f"q is {args.q.dtype}, and not fp16 or bf16"
    why = _why_not_separate(args) if args.latent is None else _why_not_latent(args, args.latent)
    return why or why_not_hooks(args)


def _why_not_separate(args: AttentionArgs) -> str | None:
    refused = {
        "compute": args.compute is not None,
        "probs_scale": args.probs_scale is not None,
        "blocks": args.blocks is not None,
        "hadamard": args.hadamard,
        "variant.query": args.hooks.query is not None,
        "interleaved heads": args.panels is not None,
        "layout 'phdsx'": args.pages is not None and args.pages.k.shape[2] * args.pages.v.shape[2] > 1,
        "scales by channel": varies(args.scales.k, 3) or varies(args.scales.v, 3),
        "8-bit k or v outside a cache": args.pages is None and not args.q.dtype == args.k.dtype == args.v.dtype,
    }
    if name := next((name for name, is_given in refused.items() if is_given), None):
        return f"with heads of {args.q.shape[3]} it takes no {name}"
    return _why_not_copied(args.q, *stored_rows(args))


def _why_not_copied(*tensors: torch.Tensor | None) -> str | None:
    if all(is_aligned(x) for x in tensors if x is not None):
        return None
    return "cp.async needs the rows of q, of the keys and of the values to be contiguous, and aligned to 16 bytes"


def _why_not_latent(args: AttentionArgs, cache: LatentTensors) -> str | None:
    dim, v_dim, width = fixed(args.q.shape[3]), fixed(args.v.shape[3]), fixed(cache.kv.shape[2])
    groups = 1 if cache.group_scales is None else fixed(cache.group_scales.shape[2])
    if v_dim not in _V_DIMS or dim - v_dim not in (0, CHUNK.value):
        return f"a row has {dim} values and v_dim is {v_dim}, and not 128, 256 or 512 with 0 or {CHUNK.value} more"
    if width % (groups * CHUNK.value):
        return f"cache.kv's {'groups' if groups > 1 else 'rows'} are no multiple of {CHUNK.value} values"
    if cache.rope is not None and cache.rope.dtype != args.q.dtype:
        return f"cache.rope is {cache.rope.dtype}, and q is {args.q.dtype}"
    return _why_not_copied(args.q, cache.kv, cache.rope)


@cache
def _choose(problem: Problem, separate_v: bool, decodes: bool, itemsize: int) -> Kernel:
    config = Config(ROWS.value, _KEYS, problem.dim, problem.v_dim, separate_v, decodes, *_REGISTERS[itemsize])
    family = f"{'wide' if separate_v else 'latent'}_{'decode' if decodes else 'prefill'}_hopper"
    name = problem.kernel_name(family, config.block_m, config.block_n)
    function = latent_decode_kernel if decodes else latent_prefill_kernel
    return Kernel(name, function, config, warps=4, registers=_LAUNCH_REGISTERS, pdl=True)


def _kernel_for(args: AttentionArgs, decodes: bool) -> Kernel:
    rows = args.k if args.latent is None else args.latent.kv
    return _choose(problem_of(args), args.latent is None, decodes, rows.itemsize)


def _suits_skinny(args: AttentionArgs) -> bool:
    """Whether a decode has few rows, over codes that hold the whole value and whose strips each have one scale."""
    cache, strip = args.latent, skinny.STRIP.value
    if cache is None or cache.kv.itemsize > 1 or (width := fixed(cache.kv.shape[2])) < args.v.shape[3]:
        return False
    groups = 1 if cache.group_scales is None else fixed(cache.group_scales.shape[2])
    rows = args.q.shape[1] * (most_queries(args) if args.indices is None else 1)
    parts = (part for part in (cache.kv, cache.rope, cache.group_scales) if part is not None)
    is_near = all(stride < 2**32 for part in parts for stride in part.stride()[:2])
    return (groups == 1 or width % (groups * strip) == 0) and bool(rows <= _SKINNY_ROWS) and is_near


@cache
def _skinny(problem: Problem) -> Kernel:
    config = skinny.Config(_SKINNY_ROWS, _KEYS, problem.dim, problem.v_dim)
    name = problem.kernel_name("latent_decode_hopper", config.block_m, config.block_n)
    return Kernel(name, skinny.skinny_latent_kernel, config, warps=4, pdl=True)


def prepare_decode(args: AttentionArgs, gpu: Gpu) -> Launch:
    scheduled, operands, mods = as_scheduled(args), operands_of(args), mods_of(args, gpu)
    if _suits_skinny(args):
        return decode_launch(scheduled, _skinny(problem_of(args)), _SKINNY_EACH * gpu.sms, operands, mods, gpu)
    tensors = operands, results_of(args)
    return decode_launch(scheduled, _kernel_for(args, True), gpu.sms, tensors, mods, gpu, stores_whole_tiles=True)


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    launch = prefill_launch(args, _kernel_for(args, False), gpu)
    return [launch._replace(programs=smaller(launch.programs, gpu.sms))]
