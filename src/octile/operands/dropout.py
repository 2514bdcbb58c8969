"""A request to drop some of attention's weights at random."""

from dataclasses import dataclass

import torch

from octile.operands import checks


@dataclass(frozen=True, eq=False)
class Dropout:
    """Each score draws one Philox byte r, and keeps its weight if `r <= floor(255 * (1 - p))`.

    The byte depends on the seed, the offset and the score's position alone, so every back end draws the same. Kept
    weights are scaled by `1 / (1 - p)`.

    Attributes:
        p: From 0 up to, but not including, 1.
        seed: An int from −2⁶³ to 2⁶⁴ − 1, or an int32 or int64 tensor of one element on q's device. By default each
            call, and each replay of a CUDA graph, draws one from torch's generator.
        offset: Likewise, but 0 by default. Each offset gives a seed another pattern.
        record: Receives r for each score inside the sequence and the causal or window band. It is uint8,
            `[B, H, Sq, Sk]`, or for packed tensors `[H, tokens, max Sk]`.

    >>> from octile import attention
    >>> q, k, v = torch.randn(3, 1, 10, 2, 32)
    >>> dropout = Dropout(0.1, seed=7)
    >>> torch.equal(attention(q, k, v, dropout=dropout), attention(q, k, v, dropout=dropout))
    True
    """

    p: float
    seed: int | torch.Tensor | None = None
    offset: int | torch.Tensor = 0
    record: checks.Written[torch.Tensor | None] = None

    def __post_init__(self) -> None:
        checks.check_number("dropout.p", self.p)
        if not 0 <= self.p < 1:
            raise ValueError(f"dropout.p must be at least 0 and less than 1, not {self.p}")
        if self.seed is not None:
            _check_64_bits("dropout.seed", self.seed)
        _check_64_bits("dropout.offset", self.offset)
        checks.check_type("dropout.record", self.record, torch.Tensor, "a tensor", optional=True)
        if self.record is not None:
            checks.check_dtype("dropout.record", self.record.dtype, (torch.uint8,))


def _check_64_bits(name: str, value: int | torch.Tensor) -> None:
    checks.check_type(name, value, checks.INT_OR_TENSOR, "an int or a tensor")
    if not isinstance(value, torch.Tensor):
        checks.check_int(name, value, most=2**64 - 1)
        return
    checks.check_dtype(name, value.dtype, checks.INDICES)
    if value.numel() != 1:
        raise ValueError(f"{name} must be an int or a tensor of one element, not of shape {list(value.shape)}")
