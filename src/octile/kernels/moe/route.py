"""The router: scores, group-limited top-k and weights, with one warp at a time on each token.

Experts are laid out as `[groups, group size]`, and compared by integer keys. Those give NaN a place in the order and
leave a value below −inf for experts that are out of the running, so a token's choices are always distinct experts.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.pdl import FEW_CTAS, pdl_wait
from octile.kernels.common.strided import Matrix, load_matrix, matrix
from octile.kernels.common.types import Function
from octile.kernels.moe.arguments import MAX_EXPERTS, RouteArgs
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Kernel, Launch, short_name
from octile.runtime.plans.slots import fixed, smaller

_NAN_KEY = tl.constexpr(2**31 - 1)
_EXCLUDED = tl.constexpr(-(2**31) + 1)
_NO_INDEX = tl.constexpr(MAX_EXPERTS)
_CTAS_PER_SM = 16  # more would take longer to start than a token takes to route


class Config(NamedTuple):
    groups: int
    group_size: int
    padded_groups: int
    padded_size: int
    kept: int
    top_k: int
    scoring: Function
    renormalize: bool
    pdl: bool


@triton.jit
def softmax(logits: tl.tensor) -> tl.tensor:
    powers = tl.exp(logits - tl.max(logits))
    return powers / tl.sum(powers)


@triton.jit
def sigmoid(logits: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-logits))


@triton.jit
def sqrt_softplus(logits: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(logits))
    rounded = 1 + small
    # Triton has no log1p. The quotient undoes the rounding of the sum.
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return tl.sqrt_rn(tl.maximum(logits, 0.0) + log1p)


_SCORINGS = {"softmax": softmax, "sigmoid": sigmoid, "sqrt_softplus": sqrt_softplus}


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Turn a float's bits into an int32 of the same order, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _keys(x: tl.tensor, exists: tl.tensor) -> tl.tensor:
    keys = tl.where(x == 0, 0, _flip_negatives(x.to(tl.int32, bitcast=True)))  # −0 ties with 0
    return tl.where(exists, tl.where(x == x, keys, _NAN_KEY), _EXCLUDED)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    return _flip_negatives(keys).to(tl.float32, bitcast=True)


@triton.jit
def _ranks(keys: tl.tensor, indices: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The places of the COUNT best keys, from 0 up, and −1 for the others. Ties go to the lower index."""
    ranks = tl.full(keys.shape, -1, tl.int32)
    for rank in range(COUNT):
        is_best = keys == tl.max(keys)
        chosen = is_best & (indices == tl.min(tl.where(is_best, indices, _NO_INDEX)))
        ranks, keys = tl.where(chosen, rank, ranks), tl.where(chosen, _EXCLUDED, keys)
    return ranks


@triton.jit
def _best_two_summed(keys: tl.tensor) -> tl.tensor:
    best = tl.max(keys, 1, keep_dims=True)
    is_tied = tl.sum((keys == best).to(tl.int32), 1, keep_dims=True) > 1
    second = tl.where(is_tied, best, tl.max(tl.where(keys == best, _EXCLUDED, keys), 1, keep_dims=True))
    return _value(best) + _value(second)


@triton.jit
def route_kernel(
    logits: Matrix, bias: Matrix, scale: float, chosen: tl.tensor, weights: tl.tensor, config: Config
) -> None:
    if config.pdl:
        pdl_wait()
    for token in range(tl.program_id(0), logits.rows, tl.num_programs(0)):
        _route(logits, bias, scale, chosen, weights, token, config)


@triton.jit
def _route(
    logits: Matrix, bias: Matrix, scale: float, chosen: tl.tensor, weights: tl.tensor, token: tl.tensor, config: Config
) -> None:
    groups, members = tl.arange(0, config.padded_groups)[:, None], tl.arange(0, config.padded_size)[None, :]
    experts, exists = groups * config.group_size + members, (groups < config.groups) & (members < config.group_size)
    first, tokens = 0 * token, token + 0 * experts
    scores = config.scoring(tl.where(exists, load_matrix(logits, first, tokens, experts).to(tl.float32), -float("inf")))
    if bias is None:
        keys = _keys(scores, exists)
    else:
        keys = _keys(scores + load_matrix(bias, first, 0 * experts, experts).to(tl.float32), exists)
    if config.kept < config.groups:
        group_ranks = _ranks(_keys(_best_two_summed(keys), groups < config.groups), groups, config.kept)
        keys = tl.where(group_ranks >= 0, keys, _EXCLUDED)

    ranks = _ranks(keys, experts, config.top_k)
    if config.renormalize:
        total = tl.sum(tl.where(ranks >= 0, scores, 0.0))
        scores /= tl.where(total == 0, 1.0, total)
    places = tl.cast(token, tl.int64) * config.top_k + ranks
    tl.store(chosen + places, experts, ranks >= 0)
    tl.store(weights + places, scores * scale, ranks >= 0)


@cache
def _kernel_for(name: str, config: Config) -> Kernel:
    return Kernel(name, route_kernel, config, warps=1, pdl=config.pdl, pdl_up_to=FEW_CTAS)


def prepare(args: RouteArgs, gpu: Gpu) -> Launch:
    experts, top_k = fixed(args.logits.shape[1]), fixed(args.experts.shape[1])
    shape = args.groups, experts // args.groups
    padded_groups, padded_size = map(triton.next_power_of_2, shape)
    scoring = _SCORINGS[args.scoring]
    config = Config(*shape, padded_groups, padded_size, args.kept, top_k, scoring, args.renormalize, gpu.arch == 90)
    name = f"route_portable_{short_name(args.logits.dtype)}_{args.scoring}_top{top_k}of{experts}"
    name += "_groups" * (args.kept < args.groups) + "_bias" * (args.bias is not None)
    bias = None if args.bias is None else matrix(args.bias[None, None], None)
    arguments = matrix(args.logits[None], None), bias, args.scale, args.experts, args.weights
    return Launch(_kernel_for(name, config), smaller(args.logits.shape[0], _CTAS_PER_SM * gpu.sms), arguments)
