"""What of a GEMM call may decide its kernel, and the orientation in which a kernel computes it."""

import math
from typing import NamedTuple

import torch

from octile.kernels.common.arguments import Activation
from octile.kernels.common.quant import quant_name
from octile.kernels.common.strided import is_column_major
from octile.kernels.gemm.arguments import Factor, GemmArgs
from octile.kernels.gemm.pairing import GATE_RUN, Pairing, pairing_of
from octile.kernels.gemm.weights import WeightFormat, weight_format
from octile.operands.gemm_config import GemmConfig
from octile.runtime.kernel import short_name
from octile.runtime.plans.slots import decide

WHOLE_ROW = 0


class Sizes(NamedTuple):
    """A GEMM's sizes. They steer the choice of tiles, but are never compiled in."""

    batch: int
    m: int
    n: int
    k: int


class Problem(NamedTuple):
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    out_dtype: torch.dtype
    weights: WeightFormat | None  # of a quantized b that is converted to meet a 16-bit a
    scale_period: int | None  # every scale stays the same over this much of K; None if over all of it
    scale_heights: tuple[int, int]  # rows of a, and of b, that share a scale which changes along K; 0 without one
    fast: bool
    interleave: int | None
    k_major: bool  # both operands are plain matrices, contiguous along K
    column_major: bool  # the output
    gathers: bool  # a's rows
    gate_run: int  # a tile's columns alternate between so many gates and their ups; 0 if nothing is gated
    costly_activation: bool
    keeps_zero: bool  # a result past the last column is known to be 0
    group: int | None  # output columns that share a dynamic scale: WHOLE_ROW, or None if there is no such scale
    features: tuple[str, ...]
    split_k: int | None
    config: GemmConfig

    @property
    def weight_only(self) -> bool:
        return self.weights is not None

    @property
    def bits(self) -> tuple[int, int]:
        """The size in memory of a value of a, and of b."""
        a_bits = 8 * self.a_dtype.itemsize
        return a_bits, a_bits if self.weights is None else self.weights.bits

    @property
    def acc_dtype(self) -> torch.dtype:
        if self.a_dtype == torch.int8 and self.scale_period is None:
            return torch.int32
        return torch.float64 if self.a_dtype == torch.float64 else torch.float32

    @property
    def exact_fp8(self) -> bool:
        """Tensor cores keep about 14 bits of an fp8 sum, so each step's sum must be moved to true fp32."""
        return self.a_dtype.itemsize == 1 and self.a_dtype.is_floating_point and not self.fast

    @property
    def sums_per_result(self) -> int:
        return 2 if self.gate_run else 1

    @property
    def first_pass_group(self) -> int:
        """A group that every back end can fuse, in either orientation."""
        return max(64 // self.sums_per_result, self.interleave or 0)

    def kernel_name(self, backend: str, tile: tuple[int, int, int], choices: dict[str, bool]) -> str:
        b_name = short_name(self.b_dtype) if self.weights is None else self.weights.name
        operands = "x".join(dict.fromkeys((short_name(self.a_dtype), b_name)))
        types = operands if self.out_dtype == self.a_dtype else f"{operands}_to_{short_name(self.out_dtype)}"
        return "_".join(("gemm", backend, types, "x".join(map(str, tile)), *_words(choices), *self.features))


def _words(switches: dict[str, bool]) -> tuple[str, ...]:
    return tuple(word for word, on in switches.items() if on)


def _is_costly(activation: Activation | None) -> bool:
    """A gated SiLU costs each sum about as much as scaling it does."""
    return activation is not None and activation.name not in (
        ("relu",) if activation.gate is None else ("relu", "silu")
    )


def _keeps_zero(args: GemmArgs) -> bool:
    """The built-in functions take 0 to 0. But in halves, a gate past the end gets some up's bias and c."""
    if args.in_halves and (args.bias is not None or args.c is not None):
        return False
    return args.activation is None or args.activation.kernel is None


def _b_scale_height(args: GemmArgs) -> int:
    """From halves, so many of a tile's columns share two scales: one for their gates, and one for their ups."""
    return 2 * decide(math.gcd, args.b.block_rows, args.sizes[2] // 2) if args.in_halves else args.b.block_rows


def problem_of(args: GemmArgs, regroups: bool = False) -> Problem:
    """With `regroups`, interleaved gates and ups are read in the same runs as halves are."""
    periods = [factor.block_k for factor in (args.a, args.b) if factor.block_k is not None]
    packed = args.b.packed
    present = {
        f"group{packed and packed.group}": packed is not None and packed.group is not None,
        "zeros": packed is not None and packed.zero is not None,
        "scaled": args.a.scale is not None or args.b.scale is not None,
        "blocks": bool(periods),
        "fast": args.fast,
        "interleaved": args.interleave is not None,
        "c": args.c is not None,
        "bias": args.bias is not None,
        args.activation.label if args.activation else "": args.activation is not None,
        quant_name(args.quant): args.quant is not None,
    }
    return Problem(
        args.a.data.dtype,
        args.b.data.dtype,
        args.out.dtype,
        weight_format(args.a, args.b),
        math.gcd(*periods) or None,
        (args.a.block_rows if args.a.block_k else 0, _b_scale_height(args) if args.b.block_k else 0),
        args.fast,
        args.interleave,
        k_major=args.interleave is None and not any(is_column_major(each.data) for each in (args.a, args.b)),
        column_major=args.interleave is None and is_column_major(args.out),
        gathers=args.a.gather is not None,
        gate_run=0 if args.gate is None else GATE_RUN if args.in_halves or regroups else 1,
        costly_activation=_is_costly(args.activation),
        keeps_zero=_keeps_zero(args),
        group=None if args.quant is None or args.quant.static else args.quant.group or WHOLE_ROW,
        features=_words(present),
        split_k=args.split_k,
        config=args.config,
    )


class Oriented(NamedTuple):
    """A call as a kernel sees it. Swapped, the kernel computes the transpose, bᵀ·aᵀ."""

    left: Factor
    right: Factor
    c: torch.Tensor | None
    sizes: Sizes
    gate_run: int
    pairings: tuple[Pairing | tuple[()], Pairing | tuple[()]]  # of left's rows, and of right's
    swapped: bool


def orient(args: GemmArgs, swap: bool, gate_run: int) -> Oriented:
    (batch, m, n, k), pairing = args.sizes, pairing_of(args, gate_run)
    if not swap:
        return Oriented(args.a, args.b, args.c, Sizes(batch, m, n, k), gate_run, ((), pairing), swapped=False)
    c = None if args.c is None else args.c.mT
    return Oriented(args.b, args.a, c, Sizes(batch, n, m, k), gate_run, (pairing, ()), swapped=True)
