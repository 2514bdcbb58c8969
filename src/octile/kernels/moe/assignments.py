"""A chunk's assignments on the device. Each is one of a token's top-k choices, and they are numbered token by token."""

from typing import NamedTuple

import triton
import triton.language as tl

from octile.kernels.common.sequences import Indices
from octile.kernels.common.types import Int32, Maybe, Pointer, Stride
from octile.kernels.moe.arguments import MoeArgs
from octile.runtime.arguments import Int64


class Assignments(NamedTuple):
    experts: Pointer  # [tokens, top_k], int32 or int64
    token: Stride
    choice: Stride
    expert_map: Maybe[Indices]
    all_experts: Int32
    local_experts: Int32
    top_k: Int32
    first_token: Int32  # of the chunk
    total: Int32  # in the chunk


def assignments_of(args: MoeArgs, first_token: int, tokens: int) -> Assignments:
    top_k, (token, choice) = args.experts.shape[1], map(Int64, args.experts.stride())
    expert_map = None if args.expert_map is None else Indices(args.expert_map, Int64(args.expert_map.stride(0)))
    sizes = args.all_experts, args.local_experts, top_k, first_token, tokens * top_k
    return Assignments(args.experts, token, choice, expert_map, *sizes)


@triton.jit
def local_experts(assignments: Assignments, numbers: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Each assignment's index in the weights. It is −1 from `end` on, and for any index that is out of range."""
    tokens, choices = assignments.first_token + numbers // assignments.top_k, numbers % assignments.top_k
    offsets = tokens.to(tl.int64) * assignments.token + choices.to(tl.int64) * assignments.choice
    experts = tl.load(assignments.experts + offsets, numbers < end, -1)
    if assignments.expert_map is not None:
        pointers = assignments.expert_map.pointer + experts.to(tl.int64) * assignments.expert_map.stride
        experts = tl.load(pointers, (experts >= 0) & (experts < assignments.all_experts), -1)
    return tl.where((experts >= 0) & (experts < assignments.local_experts), experts, -1).to(tl.int32)
