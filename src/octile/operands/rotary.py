"""A rotary position embedding."""

from dataclasses import dataclass

import torch

from octile.operands import checks


@dataclass(frozen=True, eq=False)
class Rotary:
    """Turns each pair among a head's first r values to `(x₁·cos − x₂·sin, x₂·cos + x₁·sin)`, in fp32.

    Attributes:
        cos: `[positions, r / 2]`, a float tensor with any strides.
        sin: Likewise.
        positions: `[tokens]`, int32 or int64: each token's row of the tables. By default token t takes row t.
        interleaved: Pair n is values 2n and 2n + 1 (GPT-J), and not n and n + r / 2 (GPT-NeoX, Llama).

    >>> angles = torch.outer(torch.arange(4096), 10_000 ** -torch.linspace(0, 1, 33)[:-1])
    >>> rotary = Rotary(angles.cos(), angles.sin(), positions=torch.tensor([17, 900]))
    >>> rotate(torch.randn(2, 8, 64), rotary).shape
    torch.Size([2, 8, 64])
    """

    cos: torch.Tensor
    sin: torch.Tensor
    positions: torch.Tensor | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        for name, table in (("rotary.cos", self.cos), ("rotary.sin", self.sin)):
            checks.check_type(name, table, torch.Tensor, "a tensor")
            checks.check_dtype(name, table.dtype, checks.FLOATS)
        if self.cos.ndim != 2 or self.cos.shape[0] == 0 or self.cos.shape[1] == 0:
            raise ValueError(f"rotary.cos must be [positions, r / 2] and not empty, but is {list(self.cos.shape)}")
        checks.check_shape("rotary.sin", self.sin, self.cos.shape)
        checks.check_type("rotary.positions", self.positions, torch.Tensor, "a tensor", optional=True)
        if self.positions is not None:
            checks.check_dtype("rotary.positions", self.positions.dtype, checks.INDICES)
        checks.check_type("rotary.interleaved", self.interleaved, bool, "a bool")
