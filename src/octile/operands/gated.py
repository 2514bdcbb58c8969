"""A gated activation, such as SwiGLU."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from octile.operands import checks

_FP32 = torch.finfo(torch.float32)


@dataclass(frozen=True)
class Gated:
    """An `activation` that halves the columns: `function(alpha · gate) / alpha · (up + shift)`.

    Attributes:
        function: Any elementwise activation that `gemm` takes: a name, a `@triton.jit` function, or the pair of one and
            its PyTorch reference function.
        interleaved: Columns 2n and 2n + 1 are gate and up. By default the gates are the first half of the columns, and
            the ups the second.
        limit: Positive. Before anything else, gates are clamped to at most this, and ups to within ± this.
        alpha: Positive.
        shift: Any finite number.

    >>> from octile import gemm
    >>> gemm(torch.tensor([[3.0, -1.0, 5.0, 7.0]]), torch.eye(4), activation=Gated("relu", shift=1.0)).tolist()
    [[18.0, 0.0]]
    """

    function: Any = "silu"
    _: KW_ONLY
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        if self.function is None or isinstance(self.function, Gated):
            raise TypeError(f"function must be an elementwise activation, not {type(self.function).__name__}")
        checks.check_type("interleaved", self.interleaved, bool, "True or False")
        if self.limit is not None:
            _check_range("limit", self.limit, _FP32.tiny, "positive and finite")
        _check_range("alpha", self.alpha, _FP32.tiny, "positive and finite")
        _check_range("shift", self.shift, _FP32.min, "finite")


def _check_range(name: str, value: float, least: float, wanted: str) -> None:
    checks.check_number(name, value)
    if not least <= value <= _FP32.max:
        raise ValueError(f"{name} must be {wanted} in fp32, not {value}")
