"""Every private name of PyTorch that Octile reads, and what happens under a release that lacks it.

| Missing | Effect |
|---|---|
| A way to tell that something watches PyTorch's calls | Every eager call goes through its operator, which is slower |
| A way to set `with torch.device(...)` aside | Calls inside such a block do |
| The raw stream | It comes from a `torch.cuda.Stream`, which is slower |
| A view's base, or its creation flags | Writing to a view that autograd tracks raises |
| Dynamo's internals | Hooks raise under `torch.compile` |
| Inductor's | vLLM's `--quantization octile` raises. Each release of vLLM pins one of PyTorch |
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

# Each is `module:attribute`.
NAMES = {
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "function_modes": "torch._C:_is_torch_function_mode_enabled",
    "transforms": "torch._C:_are_functorch_transforms_active",
    "dual_level": "torch.autograd.forward_ad:_current_level",
    "pop_mode": "torch._C:_pop_torch_function_stack",
    "push_mode": "torch._C:_push_on_torch_function_stack",
    "device_mode": "torch.utils._device:DeviceContext",
    "raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "base": "torch:Tensor._base",
    "set_creation": "torch._C._autograd:_set_creation_meta",
    "default_creation": "torch._C._autograd:CreationMeta.DEFAULT",
    "comptime": "torch._dynamo.comptime:comptime",
    "tracer": "torch._dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "install_guard": "torch._dynamo.guards:install_guard",
    "identity_guard": "torch._dynamo.guards:GuardBuilder.ID_MATCH",
    "constant": "torch._dynamo.variables:ConstantVariable",
    "list": "torch._dynamo.variables:ListVariable",
    "tuple": "torch._dynamo.variables:TupleVariable",
    "method": "torch._dynamo.variables:UserMethodVariable",
    "fwd_only": "torch._inductor.pattern_matcher:fwd_only",
    "fx_to_pattern": "torch._inductor.pattern_matcher:fx_to_pattern",
    "virtualized": "torch._inductor.virtualized:V",
    "overload": "torch._ops:OpOverload",
}
_VIEWS = "Writing to a view while autograd records it"


def _find(name: str) -> Any:
    module, _, path = NAMES[name].partition(":")
    try:
        found = import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        return None
    return found


def require(name: str, feature: str) -> Any:
    if (found := _find(name)) is None:
        spelled = NAMES[name].replace(":", ".")
        raise RuntimeError(f"{feature} needs {spelled}, which PyTorch {torch.__version__} lacks")
    return found


_dispatch_modes, _function_modes, _transforms = map(_find, ("dispatch_modes", "function_modes", "transforms"))
_pop_mode, _push_mode, _device_mode = map(_find, ("pop_mode", "push_mode", "device_mode"))
_is_blind = None in (_dispatch_modes, _function_modes, _transforms, _find("dual_level"))
_forward_ad, _is_jit_tracing = torch.autograd.forward_ad, torch.jit.is_tracing

current_stream: Callable[[int], int] = _find("raw_stream") or (lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer expects to see each operator that this thread calls."""
    return bool(
        _is_blind
        or _dispatch_modes()
        or _function_modes()
        or _transforms()
        or _forward_ad._current_level >= 0
        or _is_jit_tracing()
    )


def outside_device_mode(inside: Callable[..., Any], outside: Callable[..., Any], args: Any, keywords: Any) -> Any:
    """Call `outside` with the mode of `with torch.device(...)` set aside or, if the top mode is no such, `inside`.

    That mode only changes where factories put their tensors, and we name every device.
    """
    if _is_blind or None in (_pop_mode, _push_mode, _device_mode) or not _function_modes():
        return inside(*args, **keywords)
    mode = _pop_mode()
    try:
        if type(mode) is _device_mode:
            return outside(*args, **keywords)
    finally:
        _push_mode(mode)
    return inside(*args, **keywords)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or else itself."""
    require("base", _VIEWS)
    return tensor if tensor._base is None else tensor._base


def allow_writes(tensor: torch.Tensor) -> None:
    """PyTorch forbids writing to a view from `split` or `no_grad`, for the sake of a gradient that we never give."""
    if base_of(tensor) is not tensor:
        require("set_creation", _VIEWS)(tensor, require("default_creation", _VIEWS))
