"""Why a Hopper attention kernel cannot take a call. Each function returns None if it can."""

import torch

from octile.kernels.hopper.attention.tilings import WIDEST_FP8_VALUES, WIDEST_HEAD
from octile.kernels.hopper.hooks import needs_layouts
from octile.kernels.parts.attention.encoder import suits_encoder
from octile.kernels.parts.attention.lookup import in_whole_vectors
from octile.kernels.parts.attention.problem import has_column_major_v
from octile.kernels.parts.attention.scales import varies
from octile.kernels.parts.decode.routing import route_of
from octile.operands.calls import PANEL_WIDTH, AttentionCall


def objection(call: AttentionCall) -> str | None:
    """Of the kernels that the call would be routed to."""
    if suits_encoder(call):
        return _encoder_objection(call)
    return _prefill_objection(call) if route_of(call).prefills else _operand_objection(call)


def _operand_objection(call: AttentionCall) -> str | None:
    """What none of them takes."""
    if torch.float32 in (call.q.dtype, call.v.dtype):
        return f"{'q' if call.q.dtype == torch.float32 else 'v'} is torch.float32, and it takes 16 bits and 8"
    for name, tensor in (("q", call.q), ("v", call.v)):
        if tensor.shape[3] > WIDEST_HEAD or tensor.shape[3] % 8:
            return f"{name}'s head size is {tensor.shape[3]}, and it takes multiples of 8 up to {WIDEST_HEAD}"
    for name, hook in zip(call.hooks._fields, call.hooks[:3], strict=False):
        if hook and (function := needs_layouts(hook.kernel)):
            return f"variant.{name} calls {function}, which would need a layout in a Gluon kernel"
    return None


def _tma_objection(**tensors: torch.Tensor) -> str | None:
    for name, tensor in tensors.items():
        if not in_whole_vectors(tensor):
            return f"TMA needs {name}'s last axis contiguous, and its size, address and strides in whole 16 bytes"
    return None


def why_wide_values(call: AttentionCall) -> str | None:
    """Why an 8-bit V cannot go to the tensor cores as it is."""
    if call.q.itemsize > 1:
        return "q has 16 bits"
    if call.pages is not None:
        return "a cache is widened as it is read"
    if call.v.dtype == torch.int8:
        return "int8 is too coarse for probabilities"
    if varies(call.scales.v, 2):
        return "a scale for each token would have to ride on fp8 probabilities, which have no range to spare"
    if call.v.shape[3] > WIDEST_FP8_VALUES:
        return f"the registers cannot hold two sums for a head wider than {WIDEST_FP8_VALUES}"
    return None


def _prefill_objection(call: AttentionCall) -> str | None:
    if call.int8_probs:
        return "int8 probabilities take two sweeps of the keys, and it makes one"
    if call.probs_scale is not None and (why := why_wide_values(call)):
        return f"probs_scale needs P·V in fp8, but {why}"
    copied = {"q": call.q, "k": call.k, "v": call.v, "out": call.out}
    if call.pages is not None:
        del copied["k"], copied["v"]
    elif has_column_major_v(call) or call.v.itemsize == 1:
        del copied["v"]
    return _operand_objection(call) or _tma_objection(**copied)


def _encoder_objection(call: AttentionCall) -> str | None:
    if call.panels is not None and call.panels.q.shape[1] > 1:
        if call.hooks.query is not None:
            return "variant.query needs a head in one piece, and TMA copies it by panels"
        if call.panels.q.stride(1) < PANEL_WIDTH:
            return "qkv's panels overlap"
    copied = (call.q, call.k, call.v, call.out) if call.panels is None else call.panels
    return _operand_objection(call) or _tma_objection(**dict(zip(("q", "k", "v", "out"), copied, strict=True)))
