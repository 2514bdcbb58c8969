"""Checks of attention's features that have operands of their own: 8-bit scales, hooks and dropout."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from octile.kernels.attention.arguments import AttentionArgs, Dropping, Hook, Hooks, Scales
from octile.operands import checks
from octile.operands.dropout import Dropout
from octile.operands.limits import MAX_SCALE
from octile.operands.page_layouts import static_strides
from octile.operands.quantized import EIGHT_BIT, Quantized
from octile.operands.variant import Variant
from octile.ops.attention.layouts import INTERLEAVED, bhsd_strides
from octile.ops.core.hooks import kernel_and_reference

_MIXES = ("", "qkv", "qk", "kv")
_COMPUTE_DTYPES = (torch.int8, torch.float8_e4m3fn)
_FP32 = torch.finfo(torch.float32)
_HOOK_PARAMETERS = {"query": ("q", "b", "h", "i"), "score": ("s", "b", "h", "i", "j"), "mask": ("b", "h", "i", "j")}


class Operand(NamedTuple):
    """Q, K or V: a tensor, or 8-bit codes with their scale. The names are those that the caller knows."""

    name: str
    data: torch.Tensor
    scale: torch.Tensor | float | None = None
    scale_name: str = ""

    def __str__(self) -> str:
        return str(self.data.dtype) if self.scale is None else f"a Quantized of {self.data.dtype}"


def operand_of(name: str, value: torch.Tensor | Quantized) -> Operand:
    if isinstance(value, torch.Tensor):
        if value.dtype in EIGHT_BIT:
            raise TypeError(
                f"{name} is a plain tensor of {value.dtype}; give it a scale with octile.Quantized({name}, scale)"
            )
        checks.check_dtype(name, value.dtype, checks.FLOATS)
        return Operand(name, value)
    if value.block is not None:
        raise ValueError(
            f"{name}.block is {value.block}, but attention takes no blocks; give a scale that broadcasts to the data"
        )
    return Operand(name, value.data, value.scale, f"{name}.scale")


def check_mix(q: Operand, k: Operand, v: Operand) -> None:
    mix = "".join(operand.name for operand in (q, k, v) if operand.scale is not None)
    if mix not in _MIXES:
        raise TypeError(f"q is {q}, k is {k} and v is {v}, but the Quantized must be all three, q and k, or k and v")
    if mix != "kv" and k.data.dtype != q.data.dtype:
        raise TypeError(f"k is {k} but q is {q}; they must have one dtype")
    if not mix and v.data.dtype != q.data.dtype:
        raise TypeError(f"v is {v} but q is {q}; they must have one dtype")


def with_scales(args: AttentionArgs, operands: Sequence[Operand], layout: str) -> AttentionArgs:
    """Add the operands' scales, and check the options that round to 8 bits. `args` has its hooks already."""
    if args.compute is not None:
        _check_compute(args, layout)
    elif args.hadamard and args.pages is None:
        raise ValueError("hadamard=True transforms q and k before compute quantizes them, but compute is None")
    if any(operand.scale is not None for operand in operands):
        args = _with_scales(args, operands, layout)
    if args.probs_scale is not None:
        _check_probs_scale(args, args.probs_scale)
    return args


def _with_scales(args: AttentionArgs, operands: Sequence[Operand], layout: str) -> AttentionArgs:
    q, k, v = operands
    q_scale, k_scale, v_scale = _expanded_scale(q, args.q, layout), None, None
    if args.pages is None:
        k_scale, v_scale = _expanded_scale(k, args.k, layout), _expanded_scale(v, args.v, layout)
    elif args.pages.k_scale is None:
        k_scale, v_scale = _expanded_static(k.scale, args.k), _expanded_static(v.scale, args.v)
    q_factor, k_factor, v_factor = (_factor(operand.scale_name, operand.scale) for operand in operands)
    if isinstance(q.scale, float) and args.hooks.query is not None:  # the hook must see real values
        q_scale, q_factor = args.q.new_full((), q_factor, dtype=torch.float32).expand(args.q.shape), 1.0
    scale = _factor(f"scale · {q.name}.scale · {k.scale_name}", args.scale * q_factor * k_factor)
    return args._replace(scale=scale, scales=Scales(q_scale, k_scale, v_scale, v_factor))


def _factor(name: str, scale: torch.Tensor | float | None) -> float:
    """The part of a scale that the host knows."""
    if scale is None or isinstance(scale, torch.Tensor):
        return 1.0
    if not abs(scale) <= MAX_SCALE:
        raise ValueError(f"{name} must be a finite fp32 number, not {scale}")
    return scale


def _expanded_scale(operand: Operand, data: torch.Tensor, layout: str) -> torch.Tensor | None:
    """`Tensor.expand` would not do: kernels tell a scale's kind by its strides, even on axes of one entry."""
    if not isinstance(scale := operand.scale, torch.Tensor):
        return None
    strides = [0] * (operand.data.ndim - scale.ndim)
    strides += [stride if size > 1 else 0 for size, stride in zip(scale.shape, scale.stride(), strict=True)]
    per_channel = strides[-1] or (layout == INTERLEAVED and strides[1])
    strides = bhsd_strides(strides, layout)
    if per_channel and operand.name != "v":
        raise ValueError(f"{operand.scale_name} varies along a head's last axis; it must be per tensor, head or token")
    if per_channel and strides[2]:
        raise ValueError(f"v.scale has shape {list(scale.shape)}, but may vary by token or by channel, not both")
    return scale.as_strided(data.shape, strides)


def _expanded_static(scale: torch.Tensor | float | None, data: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(scale, torch.Tensor):
        return None
    head, channel = static_strides(scale)
    return scale.as_strided(data.shape, (0, head, 0, channel))


def _check_compute(args: AttentionArgs, layout: str) -> None:
    checks.check_choice("compute", args.compute, (*_COMPUTE_DTYPES, None))
    if args.k.dtype in EIGHT_BIT:
        raise ValueError(f"compute={args.compute} quantizes 16-bit operands, but k is a Quantized; give only one")
    if args.q.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"compute={args.compute} needs q, k and v in fp16 or bf16, but they are {args.q.dtype}")
    if args.hooks.query is not None:
        raise ValueError(f"compute={args.compute} conflicts with variant.query; transform q before the call")
    if layout == INTERLEAVED:
        raise ValueError(f"compute={args.compute} conflicts with layout='interleaved'; give a Quantized qkv")


def _check_probs_scale(args: AttentionArgs, probs_scale: float) -> None:
    for name, data in (("q", args.q), ("v", args.v)):
        if data.dtype not in EIGHT_BIT:
            raise ValueError(f"probs_scale needs q, k and v all Quantized, but {name} is {data.dtype}")
    by_channel = any(scale is not None and scale.stride(3) for scale in (args.scales.k, args.scales.v))
    if args.pages is not None and (args.pages.v_scale is not None or by_channel):
        raise ValueError("probs_scale conflicts with cache scales per token or channel; give them per tensor or head")
    if args.scales.v is not None and args.scales.v.stride(2):
        name = "qkv" if args.encoder else "v"
        raise ValueError(f"probs_scale conflicts with a {name}.scale per token; give one per tensor or head")
    if args.hooks.query is not None:
        raise ValueError("probs_scale conflicts with variant.query, whose result has 16 bits; give only one")
    least, most = (_FP32.tiny, _FP32.max) if args.v.dtype == torch.int8 else (1 / torch.finfo(args.v.dtype).max, 1.0)
    if not least * (1 - _FP32.eps) <= probs_scale <= most:
        raise ValueError(
            f"probs_scale must be finite and positive, from {least:.6g} to {most:.6g} for a v of {args.v.dtype}, "
            f"not {probs_scale}"
        )


def checked_hooks(variant: Variant | None) -> Hooks:
    if variant is None or all(getattr(variant, name) is None for name in _HOOK_PARAMETERS):
        return Hooks()
    items = tuple(x.contiguous() if isinstance(x, torch.Tensor) else x for x in variant.tensors)
    query, score, mask = (_checked_hook(name, getattr(variant, name), len(items)) for name in _HOOK_PARAMETERS)
    return Hooks(query, score, mask, items)


def _checked_hook(name: str, given: Any, items: int) -> Hook | None:
    if given is None:
        return None
    hook = Hook(*kernel_and_reference(f"variant.{name}", given))
    _check_parameters(name, hook.kernel.fn, items)
    return hook


@lru_cache  # reading a signature takes longer than a launch
def _check_parameters(name: str, function: Callable[..., Any], items: int) -> None:
    signature, own = inspect.signature(function), _HOOK_PARAMETERS[name]
    try:
        signature.bind(*own, *range(items))
    except TypeError:
        raise TypeError(
            f"variant.{name} takes ({', '.join(signature.parameters)}), but must take ({', '.join(own)}) "
            f"and then the {items} items of variant.tensors"
        ) from None


def checked_dropout(dropout: Dropout | None, args: AttentionArgs) -> Dropping | None:
    if dropout is None:
        return None
    if (record := dropout.record) is not None:
        checks.check_shape("dropout.record", record, args.scores_shape(record.shape[-1] if record.ndim else None))
        record = record[None] if args.packed else record
    assert dropout.seed is not None
    return Dropping(dropout.p, dropout.seed, dropout.offset, record)
