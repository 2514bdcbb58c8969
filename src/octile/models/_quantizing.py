"""Turn a checkpoint's float layers into 8-bit ones, smoothed if there are maxima from calibration."""

from collections.abc import Mapping, Sequence

import torch

from octile import Quant, quantize
from octile.checkpoints.compressed_tensors import describe
from octile.models._progress import tracked
from octile.models._projection import Site
from octile.models._smoothing import smoothing_factors
from octile.models._weights import Weights


def quantize_sites(
    weights: Weights,
    sites: Sequence[Site],
    dtype: torch.dtype,
    maxima: Mapping[Site, torch.Tensor],
    heads: Sequence[str] = (),
) -> None:
    """Rewrite `weights` in place, one layer at a time, so that the floats need never be on the device all at once.

    `heads` name the linear layers that are not among the sites.
    """
    factors = {site: _factors(weights, site, inputs) for site, inputs in maxima.items()}
    for site in tracked(sites, "Quantizing"):
        quant = Quant(dtype, smooth=1 / factors[site] if site in factors else None)
        for name, rows in zip(site.names, site.outputs, strict=True):
            weight = quantize(weights.floats(f"{name}.weight", rows, site.inputs), quant)
            weights.tensors |= {f"{name}.weight": weight.data, f"{name}.weight_scale": torch.as_tensor(weight.scale)}
    for site, smooth in factors.items():
        if site.source is None:
            weights.tensors |= {f"{name}.input_smooth": smooth for name in site.names}
        else:
            _scale_outputs(weights, site.source, _by_source(smooth, site)[:, 0].flatten())
    weights.quantization = describe(dtype, weights.tensors, heads)


def _factors(weights: Weights, site: Site, input_maxima: torch.Tensor) -> torch.Tensor:
    layers = zip(site.names, site.outputs, strict=True)
    columns = [weights.floats(f"{name}.weight", rows, site.inputs).abs().amax(0) for name, rows in layers]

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
