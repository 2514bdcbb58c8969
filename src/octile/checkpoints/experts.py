"""A layer's experts as two stacks for `moe`, from any of the ways in which checkpoints hold them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octile.checkpoints import gpt_oss
from octile.checkpoints.description import check_site
from octile.checkpoints.reader import Matrix, Store, Weights, check_alike
from octile.checkpoints.sites import ExpertsSite, Site
from octile.operands.quant import Quant
from octile.operands.quantized4 import Quantized4
from octile.operands.rebuilding import rebuilt


def read_experts(weights: Weights, site: ExpertsSite) -> tuple[Matrix, Matrix]:
    """Return the stack of gates and ups, and that of the down projections."""
    first_stack = site.stacks[0][0]
    if f"{first_stack}_blocks" in weights.tensors:
        gate_up, down = (_from_blocks(weights, site, *stack) for stack in site.stacks)
    elif first_stack in weights.tensors:
        gate_up, down = (_from_floats(weights, site, *stack) for stack in site.stacks)
    else:
        by_expert = [site.sites(expert) for expert in range(site.experts)]
        schemes = {weights.scheme(name) for sites in by_expert for each in sites for name in each.names}
        check_alike([site.name], schemes)
        if schemes != {None}:
            check_site(weights.quantization, site)
        gate_up, down = (_from_layers(weights, sites) for sites in zip(*by_expert, strict=True))
    weights.taken += [matrix for matrix in (gate_up, down) if matrix.store is not None]
    return gate_up, down


def float_stack(weights: Weights, site: ExpertsSite, name: str, rows: int, depth: int) -> Tensor:
    """Return a float stack as `[E, N, K]`, wherever it is."""
    if site.transposed:
        return weights.stored(name, site.experts, depth, rows).mT
    return weights.stored(name, site.experts, rows, depth)


def stacked(weights: Sequence[Any]) -> Any:
    """Join quantized weights of one shape along a new first axis. 4-bit codes stay in the order that kernels read."""
    fields = {
        name: torch.stack([vars(weight)[name] for weight in weights]) if isinstance(value, Tensor) else value
        for name, value in vars(weights[0]).items()
    }
    if isinstance(global_scale := fields.get("global_scale"), Tensor):
        fields["global_scale"] = global_scale.flatten()
    return rebuilt(type(weights[0]), fields)


def _stack_bias(weights: Weights, site: ExpertsSite, name: str, rows: int) -> Tensor | None:
    return weights.floats(f"{name}_bias", site.experts, rows, dtype=torch.float32) if site.bias else None


def _from_floats(weights: Weights, site: ExpertsSite, name: str, rows: int, depth: int) -> Matrix:
    float_stack(weights, site, name, rows, depth)
    if f"{name}_scale_inv" in weights.tensors or f"{name}_scale" in weights.tensors:
        raise ValueError(f"{name} is a quantized stack, and Octile reads such experts only as a layer for each")
    weight = weights.floats(name, dtype=weights.dtype)
    bias = _stack_bias(weights, site, name, rows)
    return Matrix(weight.mT if site.transposed else weight, bias, interleaved=site.interleaved)


def _from_blocks(weights: Weights, site: ExpertsSite, name: str, rows: int, depth: int) -> Matrix:
    if weights.quantization.get("quant_method") != "mxfp4":
        raise ValueError(f"the checkpoint has {name}_blocks, but quantization_config.quant_method is not 'mxfp4'")
    grid = site.experts, rows, depth // gpt_oss.GROUP
    blocks = weights.take(f"{name}_blocks", torch.uint8, *grid, gpt_oss.GROUP // 2)
    scales = weights.take(f"{name}_scales", torch.uint8, *grid)
    # Reordering the codes takes several times their memory, so it is done for one expert at a time.
    weight = stacked([Quantized4(x.flatten(1), scale, format="mxfp4") for x, scale in zip(blocks, scales, strict=True)])
    bias_dtype = weights.stored(f"{name}_bias").dtype if site.bias else None
    bias = _stack_bias(weights, site, name, rows)
    weights.tensors.pop(f"{name}_bias", None)
    return Matrix(weight, bias, interleaved=site.interleaved, store=partial(_stored_blocks, name, bias_dtype))


def _stored_blocks(name: str, bias_dtype: Any, weight: Quantized4, bias: Tensor | None) -> dict[str, Tensor]:
    tensors = as_blocks(name, [weight[expert] for expert in range(weight.shape[0])])
    return tensors if bias is None else tensors | {f"{name}_bias": bias.to(bias_dtype)}


def as_blocks(name: str, experts: Sequence[Quantized4]) -> dict[str, Tensor]:
    """Return the tensors in which gpt-oss keeps a stack of these MXFP4 matrices."""
    codes, scales = (torch.stack(parts) for parts in zip(*(each.unpack()[:2] for each in experts), strict=True))
    return {f"{name}_blocks": codes.unflatten(-1, (-1, gpt_oss.GROUP // 2)), f"{name}_scales": scales}


def _from_layers(weights: Weights, sites: Sequence[Site]) -> Matrix:
    matrices: list[Any] = [weights.unlisted_matrix(site) for site in sites]
    first: Matrix = matrices[0]
    bias = None if first.bias is None else torch.stack([matrix.bias for matrix in matrices])
    if first.store is None:
        weight = torch.stack([matrix.weight for matrix in matrices])
        for site, each in zip(sites, weight, strict=True):
            weights.keep_views(site, each)
        return Matrix(weight, bias)
    inputs = first.inputs
    if inputs is not None and inputs.scale is not None:  # all read the same codes, and the largest scale clips nothing
        inputs = Quant(inputs.dtype, scale=torch.stack([matrix.inputs.scale for matrix in matrices]).max())
    store = partial(_stored_layers, [matrix.store for matrix in matrices])
    return Matrix(stacked([matrix.weight for matrix in matrices]), bias, inputs, store=store)


def _stored_layers(stores: Sequence[Store], weight: Any, bias: Tensor | None) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for expert, store in enumerate(stores):
        tensors |= store(weight[expert], None if bias is None else bias[expert])
    return tensors
