"""Why a Hopper attention kernel cannot take a call. Each function returns None if it can."""

import torch

from octile.kernels.attention.arguments import PANEL_WIDTH, AttentionArgs
from octile.kernels.hopper.attention.tilings import WIDEST_FP8_VALUES, WIDEST_HEAD
from octile.kernels.hopper.hooks import needs_layouts
from octile.kernels.parts.attention.encoder import suits_encoder
from octile.kernels.parts.attention.lookup import in_whole_vectors
from octile.kernels.parts.attention.problem import has_column_major_v
from octile.kernels.parts.attention.scales import varies
from octile.kernels.parts.decode.routing import route_of


def objection(args: AttentionArgs) -> str | None:
    """Of the kernels that the call would be routed to."""
    if suits_encoder(args):
        return _encoder_objection(args)
    return _prefill_objection(args) if route_of(args).prefills else _operand_objection(args)


def _operand_objection(args: AttentionArgs) -> str | None:
    """What none of them takes."""
    if torch.float32 in (args.q.dtype, args.v.dtype):
        return f"{'q' if args.q.dtype == torch.float32 else 'v'} is torch.float32, and it takes 16 bits and 8"
    for name, tensor in (("q", args.q), ("v", args.v)):
        if tensor.shape[3] > WIDEST_HEAD or tensor.shape[3] % 8:
            return f"{name}'s head size is {tensor.shape[3]}, and it takes multiples of 8 up to {WIDEST_HEAD}"
    for name, hook in zip(args.hooks._fields, args.hooks[:3], strict=False):
        if hook and (function := needs_layouts(hook.kernel)):
            return f"variant.{name} calls {function}, which would need a layout in a Gluon kernel"
    return None


def _tma_objection(**tensors: torch.Tensor) -> str | None:
    for name, tensor in tensors.items():
        if not in_whole_vectors(tensor):
            return f"TMA needs {name}'s last axis contiguous, and its size, address and strides in whole 16 bytes"
    return None


def why_wide_values(args: AttentionArgs) -> str | None:
    """Why an 8-bit V cannot go to the tensor cores as it is."""
    if args.q.itemsize > 1:
        return "q has 16 bits"
    if args.pages is not None:
        return "a cache is widened as it is read"
    if args.v.dtype == torch.int8:
        return "int8 is too coarse for probabilities"
    if varies(args.scales.v, 2):
        return "a scale for each token would have to ride on fp8 probabilities, which have no range to spare"
    if args.v.shape[3] > WIDEST_FP8_VALUES:
        return f"the registers cannot hold two sums for a head wider than {WIDEST_FP8_VALUES}"
    return None


def _prefill_objection(args: AttentionArgs) -> str | None:
    if args.int8_probs:
        return "int8 probabilities take two sweeps of the keys, and it makes one"
    if args.probs_scale is not None and (why := why_wide_values(args)):
        return f"probs_scale needs P·V in fp8, but {why}"
    copied = {"q": args.q, "k": args.k, "v": args.v, "out": args.out}
    if args.pages is not None:
        del copied["k"], copied["v"]
    elif has_column_major_v(args) or args.v.itemsize == 1:
        del copied["v"]
    return _operand_objection(args) or _tma_objection(**copied)


def _encoder_objection(args: AttentionArgs) -> str | None:
    if args.panels is not None and args.panels.q.shape[1] > 1:
        if args.hooks.query is not None:
            return "variant.query needs a head in one piece, and TMA copies it by panels"
        if args.panels.q.stride(1) < PANEL_WIDTH:
            return "qkv's panels overlap"
    copied = (args.q, args.k, args.v, args.out) if args.panels is None else args.panels
    return _operand_objection(args) or _tma_objection(**dict(zip(("q", "k", "v", "out"), copied, strict=True)))
