"""An 8-bit or 4-bit stand-in for `torch.nn.Linear`, and the call that puts it into any module."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import nn

from octile import Quant, Quantized, Quantized4, gemm, quantize
from octile.checkpoints.scheme import FORMATS
from octile.models._smoothing import ChannelMaxima, Format, smoothing_factors
from octile.models._weight4 import Weight4
from octile.operands import formats4
from octile.operands.checks import check_choice, check_type

_Format = Format | Literal["int4", "mxfp4", "nvfp4"]
_FORMAT_NAMES = (*FORMATS, *formats4.FORMATS)

_REBUILDING_PACKAGES = (
    "transformers",
    "diffusers",
    "huggingface_hub",
)  # they load a model by building it from a config


class Linear(nn.Module):
    """A copy of a `torch.nn.Linear` in 8 bits, or with its weight in 4.

    It maps `[..., in_features]` to `[..., out_features]`, in the input's dtype. It is forward-only.

    Args:
        linear: The layer to copy, on any device. It is not changed.
        weights: `"int8"` or `"fp8"`, for the weight and the input alike, with a scale for each output channel and for
            each token. Or `"int4"`, `"mxfp4"` or `"nvfp4"` for the weight alone, which an fp32 input meets as bf16. Or
            a `Quantized4`, which is copied in place of the layer's own weight.
        group: For a 4-bit format, as in `Quantized4.from_float`.
        smooth: For 8 bits, `[in_features]` positive factors. The input is multiplied by them, and the weight divided.

    >>> layer = Linear(torch.nn.Linear(64, 32), weights="int8")
    >>> layer.weight.dtype, layer(torch.randn(4, 10, 64)).shape
    (torch.int8, torch.Size([4, 10, 32]))
    """

    codes: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor | None
    smooth: torch.Tensor | None
    weight4: Weight4
    bits = 8  # also in the pickles that were made before there was a choice

    @torch.no_grad()
    def __init__(
        self,
        linear: nn.Linear,
        *,
        weights: _Format | Quantized4 = "int8",
        group: int | None = None,
        smooth: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        check_type("linear", linear, nn.Linear, "a torch.nn.Linear")
        check_type("smooth", smooth, torch.Tensor, "a tensor", optional=True)
        self.out_features, self.in_features = linear.weight.shape
        self.bits = _checked_bits(weights, group, "smooth", smooth)
        if isinstance(weights, Quantized4) or self.bits == 4:
            self.weight4 = Weight4(_in_4_bits(linear.weight, weights, group), linear.weight.device)
        else:
            self._keep_in_8_bits(linear.weight, FORMATS[weights], smooth)
        self.register_buffer("bias", None if linear.bias is None else linear.bias.to(torch.float32, copy=True))

    def _keep_in_8_bits(self, floats: torch.Tensor, dtype: torch.dtype, smooth: torch.Tensor | None) -> None:
        if smooth is not None:
            if smooth.shape != (self.in_features,) or not (smooth.isfinite() & (smooth > 0)).all():
                raise ValueError(f"smooth must hold {self.in_features} finite positive factors, one for each input")
            smooth = smooth.to(floats.device, torch.float32, copy=True)
        weight = quantize(floats, Quant(dtype, smooth=None if smooth is None else 1 / smooth))
        self.register_buffer("codes", weight.data)
        self.register_buffer("scale", torch.as_tensor(weight.scale))
        self.register_buffer("smooth", smooth)

    @property
    def weight(self) -> Quantized | Quantized4:
        """`[out_features, in_features]`, after smoothing."""
        return self.weight4.value if self.bits == 4 else Quantized(self.codes, self.scale)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        a: torch.Tensor | Quantized
        if self.bits == 4:
            a = rows.bfloat16() if x.dtype == torch.float32 else rows
        else:
            a = quantize(rows, Quant(self.codes.dtype, smooth=self.smooth))
        return gemm(a, self.weight.T, bias=self.bias, out_dtype=x.dtype).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return sizes if self.bits == 4 else f"{sizes}, dtype={self.codes.dtype}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Refuse `save_pretrained`, whose checkpoint would load with a random float layer in this one's place.

        A layer does not know which model holds it, and `save_pretrained` has no hook, so only the stack can tell.
        """
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if frame.f_code.co_name == "save_pretrained" and package in _REBUILDING_PACKAGES:
                raise ValueError(
                    f"{prefix.removesuffix('.')} is a quantized Linear from swap_linears, which {package} could not "
                    "load again; call save_pretrained before swap_linears, or keep the swapped model with torch.save"
                )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Follow a module to another device, but not to another dtype: `half()` would expand fp8 codes."""

        def move(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)


def _checked_bits(weights: _Format | Quantized4, group: int | None, smoothing_name: str, smoothing: Any) -> int:
    is_named = not isinstance(weights, Quantized4)
    if is_named:
        check_choice("weights", weights, _FORMAT_NAMES)
    bits = 8 if weights in FORMATS else 4
    if group is not None and not (is_named and bits == 4):
        raise ValueError(f"group is for the name of a 4-bit format, but weights is {weights!r}")
    if smoothing is not None and bits == 4:
        raise ValueError(f"{smoothing_name} is for 8-bit inputs, but weights is {weights!r}, which keeps them in 16")
    return bits


def _in_4_bits(floats: torch.Tensor, weights: str | Quantized4, group: int | None) -> Quantized4:
    if isinstance(weights, str):
        return Quantized4.from_float(floats, weights, group=group)
    if weights.transposed or weights.shape != floats.shape:
        raise ValueError(f"weights must have the layer's shape {list(floats.shape)} and be no .T, but is {weights!r}")
    return weights


@torch.no_grad()
def swap_linears(
    module: nn.Module,
    *,
    weights: _Format = "int8",
    group: int | None = None,
    calibration: Iterable[Any] | None = None,
    skip: Collection[str] = (),
) -> list[str]:
    """Replace every `torch.nn.Linear` inside `module` with a `Linear`, and return their names.

    Subclasses of `torch.nn.Linear` are left alone, since they may compute something else. A warning gives the share
    of the parameters that stay floats in such layers and in others, such as convolutions and fused experts.

    Args:
        module: It is changed in place, or on an error not at all.
        weights: `"int8"` or `"fp8"`; or for the weights alone, `"int4"`, `"mxfp4"` or `"nvfp4"`.
        group: For a 4-bit format, as in `Quantized4.from_float`. It must divide each layer's `in_features`.
        calibration: For 8 bits, inputs that the module is run on first, for SmoothQuant. Each is one argument, a tuple
            of arguments, or a mapping of keywords such as a tokenizer returns.
        skip: Names of layers to leave alone, such as `"lm_head"`; `*` is a wildcard.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
    >>> swap_linears(model, calibration=[torch.randn(100, 64)], skip=["2"])
    ['0']
    """
    check_type("module", module, nn.Module, "a torch.nn.Module")
    check_choice("weights", weights, _FORMAT_NAMES)
    _checked_bits(weights, group, "calibration", calibration)
    if isinstance(module, nn.Linear):
        raise TypeError("module is itself a torch.nn.Linear, which cannot be replaced in place; use Linear(module)")
    chosen = _chosen_layers(module, skip)
    layers = {name: each for name, each in chosen.items() if type(each) is nn.Linear}
    distinct = set(layers.values())  # a layer that has two names stays one layer
    factors = {} if calibration is None else _calibrate(module, distinct, calibration)
    copies = {}
    for layer, name in {layer: name for name, layer in layers.items()}.items():
        try:
            copies[layer] = Linear(layer, weights=weights, group=group, smooth=factors.get(layer))
        except ValueError as error:
            raise ValueError(f"{name} cannot be swapped: {error}") from error
    _warn_of_floats(module, {name: each for name, each in chosen.items() if name not in layers})
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        setattr(module.get_submodule(parent), child, copies[layer].train(layer.training))
    _leave_fast_paths(module)
    return list(layers)


def _chosen_layers(module: nn.Module, skip: Collection[str]) -> dict[str, nn.Module]:
    """Return the layers that hold a matrix to multiply by, but for those that `skip` names."""
    if isinstance(skip, str):
        raise TypeError(f"skip must be a list of names, such as [{skip!r}], not one string")
    modules = module.named_modules(remove_duplicate=False)
    layers = {name: each for name, each in modules if type(each) is nn.Linear or _matrices(each)}
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise ValueError(f"skip names {pattern!r}, which matches no layer with a weight matrix in the module")
    return {name: each for name, each in layers.items() if not any(fnmatchcase(name, pattern) for pattern in skip)}


def _matrices(layer: nn.Module) -> list[nn.Parameter]:
    """A layer's own parameters that extend along several axes. An embedding's are looked up, and do not count."""
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return []
    return [each for each in _materialized(layer.parameters(recurse=False)) if sum(n > 1 for n in each.shape) > 1]


def _materialized(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [each for each in parameters if not nn.parameter.is_lazy(each)]


def _warn_of_floats(module: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    if layers:
        left = sum(matrix.numel() for matrix in {matrix for layer in layers.values() for matrix in _matrices(layer)})
        share = left / sum(each.numel() for each in _materialized(module.parameters()))
        examples = {type(layer).__name__: name for name, layer in reversed(list(layers.items()))}
        kinds = ", ".join(f"{kind} (such as {name!r})" for kind, name in sorted(examples.items()))
        warnings.warn(
            f"swap_linears leaves {share:.1%} of the parameters as floats, in layers that are not a plain "
            f"torch.nn.Linear: {kinds}. Name them in skip to accept that",
            stacklevel=4,  # past swap_linears and its no_grad
        )


def _calibrate(module: nn.Module, layers: set[nn.Linear], inputs: Iterable[Any]) -> dict[nn.Linear, torch.Tensor]:
    """Return the smoothing factors of the layers that the inputs reach."""
    seen = {layer: ChannelMaxima() for layer in layers}

    def observe(layer: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        seen[layer].observe(*args, *keywords.values())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(observe, with_kwargs=True))
        for item in inputs:
            if isinstance(item, Mapping):
                module(**item)
            else:
                module(*(item if isinstance(item, tuple) else [item]))
    maxima = {layer: each.values for layer, each in seen.items() if each.values is not None}
    if layers and not maxima:
        raise ValueError("calibration reached no linear layer; give at least one input, or None")
    if not all(values.isfinite().all() for values in maxima.values()):
        raise ValueError("calibration gave a linear layer an input that is not finite")
    return {layer: smoothing_factors(values, layer.weight.abs().amax(0)) for layer, values in maxima.items()}


def _leave_fast_paths(module: nn.Module) -> None:
    """PyTorch's own encoder would hand its layers' weights to one fused operator, and never call them."""
    for each in module.modules():
        if isinstance(each, nn.TransformerEncoderLayer):
            each.activation_relu_or_gelu = 0
        elif isinstance(each, nn.TransformerEncoder):
            each.use_nested_tensor = False
