"""The host side of Hopper's latent kernel: which calls it takes, and its launches."""

from functools import cache

import torch

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.latent_kv import as_scheduled, operands_of, prefill_launch
from octile.kernels.attention.latent_sm90.config import CHUNK, Config
from octile.kernels.attention.latent_sm90.kernel import latent_decode_kernel, latent_prefill_kernel
from octile.kernels.attention.problem import Problem, problem_of
from octile.kernels.attention.score_mods import score_mods_of
from octile.kernels.attention.split_kv import decode_launch
from octile.kernels.common.strided import is_aligned
from octile.kernels.sm90.wgmma import ROWS
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch
from octile.runtime.plans.slots import fixed, smaller

_V_DIMS = 128, 256, 512
_KEYS = 64
_LAUNCH_REGISTERS = 168  # an SM's, over three warpgroups. The leader gets what the other two leave
_REGISTERS = {2: (80, 192), 1: (136, 160)}  # of the producer and of the follower, by the bytes in one of `kv`'s values


def cannot_implement(args: AttentionArgs) -> str | None:
    cache, dim, v_dim = args.latent, fixed(args.q.shape[3]), fixed(args.v.shape[3])
    assert cache is not None
    width = fixed(cache.kv.shape[2])
    groups = 1 if cache.group_scales is None else fixed(cache.group_scales.shape[2])
    if args.q.dtype not in (torch.half, torch.bfloat16):
        return f"q is {args.q.dtype}, and not fp16 or bf16"
    if v_dim not in _V_DIMS or dim - v_dim not in (0, CHUNK.value):
        return f"a row has {dim} values and v_dim is {v_dim}, and not 128, 256 or 512 with 0 or {CHUNK.value} more"
    if width % (groups * CHUNK.value):
        return f"cache.kv's {'groups' if groups > 1 else 'rows'} are no multiple of {CHUNK.value} values"
    if cache.rope is not None and cache.rope.dtype != args.q.dtype:
        return f"cache.rope is {cache.rope.dtype}, and q is {args.q.dtype}"
    if not all(is_aligned(x) for x in (args.q, cache.kv, cache.rope) if x is not None):
        return "cp.async needs the rows of q and of the cache to be contiguous, and aligned to 16 bytes"
    return None


@cache
def _choose(problem: Problem, decodes: bool, itemsize: int) -> Kernel:
    config = Config(ROWS.value, _KEYS, problem.dim, problem.v_dim, decodes, *_REGISTERS[itemsize])
    name = problem.kernel_name(f"latent_{'decode' if decodes else 'prefill'}_hopper", config.block_m, config.block_n)
    function = latent_decode_kernel if decodes else latent_prefill_kernel
    return Kernel(name, function, config, warps=4, registers=_LAUNCH_REGISTERS, pdl=True)


def _kernel_for(args: AttentionArgs, decodes: bool) -> Kernel:
    assert args.latent is not None
    return _choose(problem_of(args), decodes, args.latent.kv.itemsize)


def prepare_decode(args: AttentionArgs, gpu: Gpu) -> Launch:
    kernel, mods = _kernel_for(args, True), score_mods_of(args, gpu, None)
    return decode_launch(as_scheduled(args), kernel, gpu.sms, operands_of(args), mods, gpu)


def prepare(args: AttentionArgs, gpu: Gpu) -> list[Launch]:
    launch = prefill_launch(args, _kernel_for(args, False), gpu)
    return [launch._replace(programs=smaller(launch.programs, gpu.sms))]
