"""Attention's 8-bit scales and options as torch operators take them, and their way from there to a back end."""

from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.calls import MAX_SCALE, AttentionCall, Scales
from octile.operands.page_layouts import static_strides
from octile.operands.quantized import EIGHT_BIT
from octile.ops.attention_operands import Operand, operand_names
from octile.ops.layouts import INTERLEAVED, bhsd_strides

EIGHT_BIT_SCHEMA = (
    "Tensor? q_scale=None, float? q_factor=None, Tensor? k_scale=None, float? k_factor=None, "
    "Tensor? v_scale=None, float? v_factor=None, ScalarType? compute=None, float? probs_scale=None"
)
_COMPUTE_DTYPES = (torch.int8, torch.float8_e4m3fn)
_FP32 = torch.finfo(torch.float32)


class EightBitArguments(NamedTuple):
    """The arguments of `EIGHT_BIT_SCHEMA`."""

    q_scale: torch.Tensor | None = None
    q_factor: float | None = None
    k_scale: torch.Tensor | None = None
    k_factor: float | None = None
    v_scale: torch.Tensor | None = None
    v_factor: float | None = None
    compute: torch.dtype | None = None
    probs_scale: float | None = None

    @property
    def scales(self) -> tuple[torch.Tensor | None, ...]:
        return self.q_scale, self.k_scale, self.v_scale

    def operands(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[Operand, Operand, Operand]:
        return Operand(q, *self[0:2]), Operand(k, *self[2:4]), Operand(v, *self[4:6])

    def added_to(self, call: AttentionCall, layout: str, ndim: int) -> AttentionCall:
        """Check all that needs no values. The call has its hooks already, and its operands came with `ndim` axes."""
        q_name, k_name, v_name = operand_names(call.encoder, call.pages is not None).scales
        q_scale, k_scale, v_scale = _expanded_scale(q_name, self.q_scale, call.q, layout, ndim), None, None
        if call.pages is None:
            k_scale = _expanded_scale(k_name, self.k_scale, call.k, layout, ndim)
            v_scale = _expanded_scale(v_name, self.v_scale, call.v, layout, ndim)
        elif call.pages.k_scale is None:
            k_scale, v_scale = _expanded_static(self.k_scale, call.k), _expanded_static(self.v_scale, call.v)
        scales = Scales(q_scale, k_scale, v_scale, _checked_factor(v_name, self.v_factor))
        q_factor, k_factor = _checked_factor(q_name, self.q_factor), _checked_factor(k_name, self.k_factor)
        if self.q_factor is not None and call.hooks.query is not None:  # the hook must see real values
            scales, q_factor = (
                scales._replace(q=call.q.new_full((), q_factor, dtype=torch.float32).expand_as(call.q)),
                1.0,
            )
        scale = _checked_factor(f"scale · {q_name} · {k_name}", call.scale * q_factor * k_factor)
        call = call._replace(scale=scale, scales=scales, compute=self.compute, probs_scale=self.probs_scale)
        if self.compute is not None:
            _check_compute(call, layout)
        if self.probs_scale is not None:
            _check_probs_scale(call, self.probs_scale)
        return call


def eight_bit_arguments(q: Operand, k: Operand, v: Operand, compute: Any, probs_scale: Any) -> EightBitArguments:
    checks.check_type("compute", compute, torch.dtype, "a torch.dtype", optional=True)
    checks.check_number("probs_scale", probs_scale, optional=True)
    return EightBitArguments(q.scale, q.factor, k.scale, k.factor, v.scale, v.factor, compute, probs_scale)


def _checked_factor(name: str, factor: float | None) -> float:
    if factor is None:
        return 1.0
    if not abs(factor) <= MAX_SCALE:
        raise ValueError(f"{name} must be a finite fp32 number, not {factor}")
    return factor


def _expanded_scale(
    name: str, scale: torch.Tensor | None, data: torch.Tensor, layout: str, ndim: int
) -> torch.Tensor | None:
    """`Tensor.expand` would not do: kernels tell a scale's kind by its strides, even on axes of one entry."""
    if scale is None:
        return None
    strides = [0] * (ndim - scale.ndim)
    strides += [stride if size > 1 else 0 for size, stride in zip(scale.shape, scale.stride(), strict=True)]
    per_channel = strides[-1] or (layout == INTERLEAVED and strides[1])
    strides = bhsd_strides(strides, layout)
    if per_channel and name != "v.scale":
        raise ValueError(f"{name} varies along a head's last axis; it must be per tensor, head or token")
    if per_channel and strides[2]:
        raise ValueError(f"v.scale has shape {list(scale.shape)}, but may vary by token or by channel, not both")
    return scale.as_strided(data.shape, strides)


def _expanded_static(scale: torch.Tensor | None, data: torch.Tensor) -> torch.Tensor | None:
    if scale is None:
        return None
    head, channel = static_strides(scale)
    return scale.as_strided(data.shape, (0, head, 0, channel))


def _check_compute(call: AttentionCall, layout: str) -> None:
    checks.check_choice("compute", call.compute, (*_COMPUTE_DTYPES, None))
    if call.k.dtype in EIGHT_BIT:
        raise ValueError(f"compute={call.compute} quantizes 16-bit operands, but k is a Quantized; give only one")
    if call.q.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"compute={call.compute} needs q, k and v in fp16 or bf16, but they are {call.q.dtype}")
    if call.hooks.query is not None:
        raise ValueError(f"compute={call.compute} conflicts with variant.query; transform q before the call")
    if layout == INTERLEAVED:
        raise ValueError(f"compute={call.compute} conflicts with layout='interleaved'; give a Quantized qkv")


def _check_probs_scale(call: AttentionCall, probs_scale: float) -> None:
    for name, data in (("q", call.q), ("v", call.v)):
        if data.dtype not in EIGHT_BIT:
            raise ValueError(f"probs_scale needs q, k and v all Quantized, but {name} is {data.dtype}")
    by_channel = any(scale is not None and scale.stride(3) for scale in (call.scales.k, call.scales.v))
    if call.pages is not None and (call.pages.v_scale is not None or by_channel):
        raise ValueError("probs_scale conflicts with cache scales per token or channel; give them per tensor or head")
    if call.scales.v is not None and call.scales.v.stride(2):
        name = "qkv" if call.encoder else "v"
        raise ValueError(f"probs_scale conflicts with a {name}.scale per token; give one per tensor or head")
    if call.hooks.query is not None:
        raise ValueError("probs_scale conflicts with variant.query, whose result has 16 bits; give only one")
    least, most = (_FP32.tiny, _FP32.max) if call.v.dtype == torch.int8 else (1 / torch.finfo(call.v.dtype).max, 1.0)
    if not least * (1 - _FP32.eps) <= probs_scale <= most:
        raise ValueError(
            f"probs_scale must be finite and positive, from {least:.6g} to {most:.6g} for a v of {call.v.dtype}, "
            f"not {probs_scale}"
        )
