"""Turn a checkpoint's float layers into those of a quantized one, smoothed if there are maxima from calibration.

The result is what would be saved, so a network reads it as it reads any other checkpoint.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from octile import Quant, Quantized4, quantize
from octile.checkpoints import compressed_tensors, gpt_oss
from octile.checkpoints.description import all_schemes, scheme_of
from octile.checkpoints.experts import as_blocks, float_stack
from octile.checkpoints.reader import Weights
from octile.checkpoints.scheme import FORMATS, Scheme
from octile.checkpoints.sites import ExpertsSite, Site, linear_sites
from octile.checkpoints.weight_only import WeightOnlyScheme, pack
from octile.models._progress import tracked
from octile.models._smoothing import Format, smoothing_factors
from octile.models._source import Source
from octile.operands import formats4
from octile.operands.checks import check_choice

WeightFormat = Format | Literal["int4", "mxfp4"]
WEIGHT_FORMATS = (*FORMATS, "int4", "mxfp4")
ROUTERS = r"re:.*\.(gate|router)$"  # as compressed-tensors matches names


def check_format(weights: WeightFormat | None) -> None:
    if weights is not None:
        check_choice("weights", weights, WEIGHT_FORMATS)


def format_to_round_to(source: Source, weights: WeightFormat | None, calibrates: bool = False) -> WeightFormat | None:
    """Return `weights`, or None if the checkpoint is in that format already. Nothing is rounded twice."""
    if weights is None or not source.quantization:
        return weights
    if calibrates or {scheme.format for scheme in all_schemes(source.quantization)} != {weights}:
        raise ValueError(f"{source.name} is quantized already; load it without weights and calibration")
    return None


def smallest_group(format: str) -> int:
    """A layer's inputs must be a multiple of this."""
    return 1 if format in FORMATS else min(formats4.FORMATS[format].groups)


def is_covered(description: Mapping[str, Any], site: Site | ExpertsSite) -> bool:
    """Whether a description from `describe` quantizes one of the sites that it was made for."""
    return isinstance(site, ExpertsSite) or description != gpt_oss.DESCRIPTION


def describe(
    format: str, sites: Sequence[Site | ExpertsSite], ignored: Iterable[str], model_type: str | None = None
) -> dict[str, Any]:
    """Return the `quantization_config` for rounding these sites, or refuse sizes that the format cannot hold.

    All layers share the largest group that divides each one's inputs.
    """
    if format in FORMATS:
        return compressed_tensors.describe(format, None, ignored)
    groups, least = formats4.FORMATS[format].groups, smallest_group(format)
    depths = {site.inputs: site.names[0] for site in linear_sites(sites)}
    for depth, name in depths.items():
        if depth % least:
            raise ValueError(f"{name} has {depth} inputs, but weights={format!r} needs a multiple of {least}")
    if format == "mxfp4" and model_type == "gpt_oss":  # other programs expect this model in its own format
        return dict(gpt_oss.DESCRIPTION)
    group = max(size for size in groups if not any(depth % size for depth in depths))
    return compressed_tensors.describe(format, group, ignored)


def quantize_sites(
    weights: Weights,
    sites: Sequence[Site | ExpertsSite],
    description: dict[str, Any],
    maxima: Mapping[Site, torch.Tensor],
) -> None:
    """Rewrite `weights` in place, one layer at a time, so that the floats need never be on the device all at once."""
    factors = {site: _factors(weights, site, inputs) for site, inputs in maxima.items()}
    is_smoothed_at_run_time = any(site.source is None for site in factors)
    weights.quantization = compressed_tensors.smoothed(description) if is_smoothed_at_run_time else description
    for site in tracked(sites, "Quantizing"):
        if isinstance(site, Site):
            round_site(weights, site, factors.get(site))
        elif site.stacks[0][0] in weights.tensors:
            for index in range(len(site.stacks)):
                round_stack(weights, site, index)
            split_biases(weights, site)
        else:
            for expert in range(site.experts):
                for each in site.sites(expert):
                    round_site(weights, each)
    for site, smooth in factors.items():
        if site.source is None:
            weights.tensors |= {f"{name}.input_smooth": smooth for name in site.names}
        else:
            _scale_outputs(weights, site.source, _by_source(smooth, site)[:, 0].flatten())


def round_site(weights: Weights, site: Site, smooth: torch.Tensor | None = None) -> None:
    """Replace each layer's float weight with the tensors that `weights.quantization` gives it."""
    for name, rows in site.layers:
        scheme, tensors = scheme_of(weights.quantization, name), {}
        if isinstance(scheme, Scheme):
            quant = Quant(scheme.dtype, smooth=None if smooth is None else 1 / smooth)
            weight = quantize(weights.floats(f"{name}.weight", rows, site.inputs), quant)
            tensors = {"weight": weight.data, "weight_scale": torch.as_tensor(weight.scale)}
        elif scheme is not None:
            tensors = pack(scheme, _in_4_bits(weights, weights.take(f"{name}.weight", None, rows, site.inputs), scheme))
            tensors |= {scheme.shape_record: torch.tensor([rows, site.inputs])} if scheme.shape_record else {}
        weights.tensors |= {f"{name}.{part}": tensor for part, tensor in tensors.items()}


def round_stack(weights: Weights, site: ExpertsSite, index: int) -> None:
    """Replace one of the two float stacks with gpt-oss's blocks, or with quantized layers for each expert."""
    name, rows, depth = site.stacks[index]
    stack = float_stack(weights, site, name, rows, depth)
    del weights.tensors[name]
    if _keeps_stacks(weights):
        weights.tensors |= as_blocks(name, [_in_4_bits(weights, matrix, gpt_oss.SCHEME) for matrix in stack])
        return
    for expert, matrix in enumerate(stack):
        round_site(weights, _split(weights, site, expert, index, "weight", matrix))


def split_biases(weights: Weights, site: ExpertsSite) -> None:
    """Give the layers that `round_stack` made their parts of the stacks' biases."""
    if site.bias and not _keeps_stacks(weights):
        for index, (name, rows, _) in enumerate(site.stacks):
            for expert, bias in enumerate(weights.take(f"{name}_bias", None, site.experts, rows)):
                _split(weights, site, expert, index, "bias", bias)


def _keeps_stacks(weights: Weights) -> bool:
    return weights.quantization == gpt_oss.DESCRIPTION


def _split(weights: Weights, site: ExpertsSite, expert: int, index: int, part: str, joined: torch.Tensor) -> Site:
    layers = site.sites(expert)[index]
    parts = layers._replace(interleaved=site.interleaved).parts(joined)
    weights.tensors |= {f"{name}.{part}": each for name, each in zip(layers.names, parts, strict=True)}
    return layers


def _in_4_bits(weights: Weights, floats: torch.Tensor, scheme: WeightOnlyScheme) -> Quantized4:
    """int4's scales keep a checkpoint's 16-bit dtype, which other programs would round them to."""
    floats = floats.to(weights.device, floats.dtype if floats.itemsize == 2 else weights.dtype)
    return Quantized4.from_float(floats, scheme.format, group=scheme.scale.columns)


def _factors(weights: Weights, site: Site, input_maxima: torch.Tensor) -> torch.Tensor:
    columns = [weights.floats(f"{name}.weight", rows, site.inputs).abs().amax(0) for name, rows in site.layers]

    def shared(maxima: torch.Tensor) -> torch.Tensor:
        grouped = _by_source(maxima, site)
        return grouped.amax(1, keepdim=True).expand_as(grouped).flatten()

    return smoothing_factors(shared(input_maxima), shared(torch.stack(columns).amax(0)))


def _by_source(channels: torch.Tensor, site: Site) -> torch.Tensor:
    """Along the middle axis lie the channels that come from one output of the source, and must share its factor."""
    return channels.unflatten(0, (-1, *site.shared_heads))


def _scale_outputs(weights: Weights, name: str, factors: torch.Tensor) -> None:
    """Multiply the outputs of a norm, or of a layer that is quantized already. Neither is rounded again."""
    if f"{name}.weight_scale" in weights.tensors:
        weights.tensors[f"{name}.weight_scale"] = weights.floats(f"{name}.weight_scale") * factors[:, None]
    else:
        weights.tensors[f"{name}.weight"] = weights.floats(f"{name}.weight", len(factors)) * factors
    if f"{name}.bias" in weights.tensors:
        weights.tensors[f"{name}.bias"] = weights.floats(f"{name}.bias", len(factors)) * factors
