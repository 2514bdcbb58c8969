"""Making the calls that descriptions stand for: as dry runs on meta tensors, or on random inputs to check them.

A description comes from a file, so it can name only what the two tables here hold.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

import octile
from octile.operands.quantized4 import from_state
from octile.ops.attention import backward
from octile.ops.core.backends import format_obstacle
from octile.runtime.calls import Hook, Operand, PublicCall, TensorSpec
from octile.runtime.gpu import Gpu
from octile.runtime.offline import dry_run
from octile.runtime.packs.examples import Example
from octile.runtime.packs.presets import PRESETS
from octile.runtime.trace import Launched, launched_by

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "attention": octile.attention,
    "packed_attention": octile.packed_attention,
    "paged_attention": octile.paged_attention,
    "merge_attention": octile.merge_attention,
    "attention_backward": lambda **arguments: backward.DENSE(arguments),
    "packed_attention_backward": lambda **arguments: backward.PACKED(arguments),
    "PagedCache.write": lambda cache, **arguments: octile.PagedCache.write(cache, **arguments),
    "LatentCache.write": lambda cache, **arguments: octile.LatentCache.write(cache, **arguments),
    "rotate": octile.rotate,
    "gemm": octile.gemm,
    "grouped_gemm": octile.grouped_gemm,
    "route": octile.route,
    "moe": octile.moe,
    "quantize": octile.quantize,
    "rms_norm": octile.rms_norm,
    "layer_norm": octile.layer_norm,
}
_CLASSES = {name: kind for name in octile.__all__ if isinstance(kind := getattr(octile, name), type)}
_OPERANDS = {**_CLASSES, "Quantized4": from_state}
_META_BYTES = 1 << 60
_CODE_SPREAD = 40  # the codes' standard deviation: int8 saturates at about three of them
_BYTES = {"codes": (0, 256), "zero": (0, 16), "scale": (120, 124)}  # ranges, in a `Quantized4`

_Make = Callable[[str, TensorSpec], torch.Tensor]  # also takes the name of the argument or the field


def preset(name: str, gpu: Gpu) -> Iterator[Example]:
    return PRESETS[name](format_obstacle("", torch.float8_e4m3fn, gpu) is None)


@cache
def hooks_of(modules: tuple[str, ...]) -> dict[str, Any]:
    """Import the modules that the user has named, and return their top-level jit functions by hash."""
    from triton.runtime.jit import JITCallable

    from octile.runtime.compile.hook_hash import hook_hash

    members = [member for module in modules for member in vars(import_module(module)).values()]
    return {hook_hash(member): member for member in members if isinstance(member, JITCallable)}


def plan(call: PublicCall, gpu: Gpu, modules: tuple[str, ...] = ()) -> tuple[Launched, ...]:
    """Return the kernels that a call would launch, or raise ValueError. `modules` define its hooks."""
    try:
        with dry_run(gpu) as state:
            _bind(call, partial(_on_meta, {}), hooks_of(modules))()
    except Exception as error:  # a file may hold sizes and options that no caller could give
        raise ValueError(str(error) if isinstance(error, (ValueError, TypeError)) else repr(error)) from error
    if not (kernels := launched_by(state.launches, gpu)):
        raise ValueError("no kernel would run it")
    return kernels


def on_random_inputs(call: PublicCall, device: torch.device) -> partial[Any]:
    """Bind a call of contiguous or transposed tensors. The inputs are the same every time."""
    return _bind(call, partial(_random, torch.Generator(device).manual_seed(0)), {})


def relative_error(call: PublicCall, device: torch.device) -> float:
    """Run a call and its reference, and return the largest relative error of a row of their results."""
    results, expected = (_results(on_random_inputs(call, device), backend) for backend in (None, "reference"))
    return torch.stack([_error(*pair) for pair in zip(results, expected, strict=True)]).max().item()


def _bind(call: PublicCall, make: _Make, hooks: Mapping[str, Any]) -> partial[Any]:
    def value_of(name: str, value: Any) -> Any:
        if isinstance(value, TensorSpec):
            if name in ("outs", "lses"):  # a stack would be cut into as many tensors as its first size says
                raise ValueError(f"{name} must be a list of tensors")
            return make(name, value)
        if isinstance(value, Operand):
            return _known("type", value.kind, _OPERANDS)(**{key: value_of(key, item) for key, item in value.fields})
        if isinstance(value, tuple):
            return tuple(value_of("", item) for item in value)
        return _known("hook", value.hash, hooks) if isinstance(value, Hook) else value

    function = _known("function", call.function, _FUNCTIONS)
    return partial(function, **{name: value_of(name, value) for name, value in call.arguments})


def _known(what: str, name: str, table: Mapping[str, Any]) -> Any:
    if name not in table:
        raise ValueError(f"this Octile has no {what} {name!r:.80}")
    return table[name]


def _on_meta(buffers: dict[int, torch.Tensor], name: str, spec: TensorSpec) -> torch.Tensor:
    memory = torch.empty(_META_BYTES, dtype=torch.uint8, device="meta")
    memory = memory if spec.buffer is None else buffers.setdefault(spec.buffer, memory)
    return memory.view(spec.dtype).as_strided(spec.shape, spec.strides, spec.offset // spec.dtype.itemsize)


def _random(generator: torch.Generator, name: str, spec: TensorSpec) -> torch.Tensor:
    x = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=generator.device)
    if spec.values is not None:
        return x.copy_(torch.tensor(spec.values)[torch.arange(x.numel()) % len(spec.values)].view(spec.shape))
    if spec.dtype == torch.int32:  # pages, slots or positions
        return x.copy_(torch.randperm(x.numel(), generator=generator, device=x.device).view(spec.shape))
    if spec.dtype == torch.uint8:
        return x.random_(*_BYTES[name], generator=generator)
    if name.endswith("scale"):
        return x.uniform_(0.5 / _CODE_SPREAD, 1.5 / _CODE_SPREAD, generator=generator)
    noise = torch.randn(spec.shape, generator=generator, device=x.device)
    return x.copy_(noise if x.itemsize > 1 else (noise * _CODE_SPREAD).round().clamp(-127, 127))


def _results(bound: partial[Any], backend: str | None) -> tuple[Any, ...]:
    if (returned := bound(backend=backend)) is not None:
        return returned if isinstance(returned, tuple) else (returned,)
    written = *vars(bound.keywords["cache"]).values(), bound.keywords.get("q")  # a `write` returns nothing
    return tuple(x for x in written if isinstance(x, torch.Tensor))


def _error(result: torch.Tensor | octile.Quantized, expected: Any) -> torch.Tensor:
    step: torch.Tensor | float = 0.0
    if isinstance(result, octile.Quantized):  # codes may differ by one step
        codes = expected.data.float()
        steps = codes.abs() / 8 if expected.data.is_floating_point() else torch.ones_like(codes)
        scale = expected.scale.repeat_interleave(expected.block[-1], -1) if expected.block else expected.scale
        result, expected, step = result.dequantize(torch.float32), codes * scale, steps * scale
    misses = ((result.float() - expected.float()).abs() - step).clamp(min=0).norm(dim=-1)
    norms = expected.float().norm(dim=-1)
    return (misses / norms.maximum(norms.mean())).max()  # a row that happens to be small is not judged by its own size
