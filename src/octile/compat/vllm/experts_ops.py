"""A layer's experts after routing, as one operator in vLLM's graphs, and the calls that warm it up.

`linear_ops` says why it is an operator, and `weight_only_ops` what fields are.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import octile
from octile import Gated, Quant, Quantized, Quantized4
from octile.compat.vllm.warm_up import described, placeholders
from octile.ops.core.library import define
from octile.ops.core.plan_cache import planned
from octile.ops.core.schema import Schema
from octile.runtime.sweep import placeholder


class Experts(NamedTuple):
    """What a layer holds once it is loaded. Other than `x_quant`, these are `moe`'s arguments."""

    gate_up: Tensor | Quantized | Quantized4  # [E, H, 2I]
    down: Tensor | Quantized | Quantized4  # [E, I, H]
    activation: Gated
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    inputs: Quant | None = None
    x_quant: Quant | None = None  # if x is not quantized as the hidden values are


FIELDS = Schema("experts", Experts)


def run_experts(x: Tensor, experts: Tensor, weights: Tensor, expert_map: Tensor | None, *fields: Any) -> Tensor:
    """Return this rank's part of the layer's output, `[tokens, H]`."""
    held = FIELDS.keywords([*fields, *[None] * (FIELDS.length - len(fields))])  # PyTorch drops trailing Nones
    x, experts, weights = (each.contiguous() for each in (x, experts, weights))  # as they were warmed up
    rows = octile.quantize(x, held.pop("x_quant")) if "x_quant" in held else x
    y: Tensor = octile.moe(rows, experts=experts, weights=weights, expert_map=expert_map, out_dtype=x.dtype, **held)
    return y


def _fake(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


_ROUTED = "Tensor x, Tensor experts, Tensor weights, Tensor? expert_map"
EXPERTS = define(f"_vllm_experts({_ROUTED}, {FIELDS.text(writes=False)}) -> Tensor", planned(run_experts), _fake)


class ExpertsShape(NamedTuple):
    """All that decides the kernels of a layer's experts."""

    hidden_size: int
    top_k: int
    dtype: torch.dtype  # of its input and output
    arguments: tuple[Any, ...]  # the operator's from `expert_map` on, as `described` gives them

    @classmethod
    def of(cls, held: Experts, expert_map: Tensor | None, top_k: int, dtype: torch.dtype) -> "ExpertsShape":
        return cls(held.down.shape[2], top_k, dtype, described([expert_map, *FIELDS.flatten(held._asdict())]))

    @property
    def token_unit(self) -> int:
        """Tiles are chosen by the rows that an expert can expect, so a kernel may change at any count."""
        return 1

    def rehearse(self, tokens: int) -> None:
        """Make on meta tensors the layer's call for so many tokens. This is for a dry run."""
        x = placeholder((tokens, self.hidden_size), self.dtype)
        experts, weights = (placeholder((tokens, self.top_k), dtype) for dtype in (torch.int32, torch.float32))
        run_experts(x, experts, weights, *placeholders(self.arguments))
