"""The operators of attention's backward pass: their declarations, results, back end and launches.

They are private. Autograd calls them with a forward call's own arguments, and a saved trace names them.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from octile.kernels.attention.arguments import BackwardArgs
from octile.kernels.attention.score_options import ScoreOptions
from octile.operands import checks
from octile.operands.blocks import Blocks
from octile.operands.dropout import Dropout
from octile.operands.sequences import Sequences
from octile.operands.variant import Variant
from octile.ops.attention import reference_backward
from octile.ops.attention.call import (
    Align,
    DenseCall,
    FusedLayout,
    Inputs,
    Options,
    PackedCall,
    SkipShort,
    checked_args,
)
from octile.ops.attention.layouts import Layout, as_bhs, as_bhsd, lse_shape
from octile.ops.attention.plan import fp64_obstacle
from octile.ops.core.backends import Backend, choose_backend
from octile.ops.core.gradients import SECOND_DERIVATIVE, no_formula
from octile.ops.core.operation import Operation, Prepared
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch
from octile.runtime.plans.slots import decide


class Saved(NamedTuple):
    """A forward call's results, and their gradients."""

    output: torch.Tensor
    lse: torch.Tensor
    d_output: torch.Tensor
    d_lse: torch.Tensor | None = None


class Repeated(NamedTuple):
    """Those of a forward call's `Options` on which its gradients depend."""

    scale: float | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    align: Align = "bottom_right"
    scores: ScoreOptions = ScoreOptions()
    variant: Variant | None = None
    dropout: Dropout | None = None
    skip_short: SkipShort = 0
    backend: Backend = None


class Wanted(NamedTuple):
    wants_bias: bool = False
    wants_sinks: bool = False
    deterministic: bool = False


class DenseBackward(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    saved: Saved
    layout: Layout = "bshd"
    q_seqs: Sequences | None = None
    k_seqs: Sequences | None = None
    blocks: Blocks | None = None
    repeated: Repeated = Repeated()
    wanted: Wanted = Wanted()

    def inputs(self) -> Inputs:
        """Those of the forward call."""
        return DenseCall(self.q, self.k, self.v, self.layout, self.q_seqs, self.k_seqs, self.blocks).inputs()

    def new_gradients(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The operator's first results, and dQ, dK and dV.

        Entries of q that share an entry of k each get a dK and a dV of their own, which are wide enough to be summed.
        """
        q, k = self.q, self.k
        is_shared = q.ndim == 4 and q.shape[0] != k.shape[0]
        first, dtype = (q.shape[0], _wide(q)) if is_shared else (k.shape[0], q.dtype)
        gradients = [q.new_empty(q.shape), *(x.new_empty((first, *x.shape[1:]), dtype=dtype) for x in (k, self.v))]
        return gradients, gradients


class PackedBackward(NamedTuple):
    qkv: torch.Tensor
    saved: Saved
    seqs: Sequences | None = None
    layout: FusedLayout = "t3hd"
    repeated: Repeated = Repeated()
    wanted: Wanted = Wanted()

    def inputs(self) -> Inputs:
        checks.check_choice("layout", self.layout, ("t3hd", "th3d"))
        return PackedCall(self.qkv, self.seqs, self.layout).inputs()

    def new_gradients(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        d_qkv = self.qkv.new_empty(self.qkv.shape)
        return [d_qkv], [part.data for part in self._replace(qkv=d_qkv).inputs()[:3]]


def _wide(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _check_saved(saved: Saved, q: torch.Tensor, v_dim: int, layout: str) -> None:
    for name, tensor in zip(saved._fields, saved, strict=True):
        if tensor is not None:
            is_lse = name.endswith("lse")
            checks.check_dtype(name, tensor.dtype, (torch.float32,) if is_lse else checks.FLOATS)
            checks.check_shape(name, tensor, lse_shape(q, layout) if is_lse else (*q.shape[:-1], v_dim))


def _prepare(call: DenseBackward | PackedBackward) -> Prepared:
    inputs, saved, bias = call.inputs(), call.saved, call.repeated.scores.bias
    forward, q, layout = checked_args(inputs, Options(**call.repeated._asdict())), inputs.q.data, inputs.layout
    _check_saved(saved, q, forward.v.shape[3], layout)
    results, operands = call.new_gradients()
    d_bias = q.new_empty(bias.shape, dtype=_wide(q)) if call.wanted.wants_bias and bias is not None else None
    d_sinks = q.new_empty(saved.lse.shape, dtype=_wide(q)) if call.wanted.wants_sinks else None
    dq, dk, dv = (as_bhsd(x, layout) for x in operands)
    args = BackwardArgs(
        forward._replace(out=as_bhsd(saved.output, layout), lse=as_bhs(saved.lse)),
        as_bhsd(saved.d_output, layout),
        None if saved.d_lse is None else as_bhs(saved.d_lse),
        dq,
        dk,
        dv,
        None if d_bias is None else d_bias[(None,) * (4 - d_bias.ndim)],
        None if d_sinks is None else as_bhs(d_sinks),
        call.wanted.deterministic,
    )
    return Prepared((*results, d_bias, d_sinks), partial(_run, args, call.repeated.backend))


def _torch_is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def _run(args: BackwardArgs, backend: str | None) -> None:
    """The forward pass has checked the index values, and autograd that they have not changed since."""
    q = args.forward.q
    if decide(_torch_is_deterministic, per_call=True):
        args = args._replace(deterministic=True)
    # A forward kernel must not take a call whose backward pass would then raise, so "hopper" asks only for the fastest.
    choice = choose_backend(None if backend == "hopper" else backend, q.device, partial(_why_not, args))
    for sums in (args.d_bias, args.d_sinks, *((args.dk, args.dv) if q.numel() == 0 else ())):
        if sums is not None:
            sums.fill_(0)
    if q.numel() == 0:
        return

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.attention import dispatch

        return dispatch.for_backward(args, choice.backend, gpu)

    choice.run("attention_backward", q.dtype, partial(reference_backward.gradients, args), launches)


def _why_not(args: BackwardArgs, backend: str) -> str | None:
    if obstacle := fp64_obstacle(args.forward):
        return obstacle

    from octile.kernels.attention import dispatch  # only now, because it needs Triton

    return dispatch.why_not_backward(args, backend)


_ONCE = no_formula(SECOND_DERIVATIVE)
DENSE: Operation[Any] = Operation("attention_backward", DenseBackward, _prepare, results=5, formula=_ONCE)
PACKED: Operation[Any] = Operation("packed_attention_backward", PackedBackward, _prepare, results=3, formula=_ONCE)
