"""The tensors that make up a `LatentCache`, and their checks."""

from dataclasses import KW_ONLY, dataclass

import torch

from octile.operands import checks
from octile.operands.limits import MAX_HEAD_DIM, MAX_LATENT_TAIL, MAX_ROWS
from octile.operands.paged_tensors import CACHE_DTYPES, check_no_scales, check_scale
from octile.operands.quantized import EIGHT_BIT


@dataclass(frozen=True, eq=False)
class LatentTensors:
    """The fields of a `LatentCache`, which adds the operations on them."""

    kv: torch.Tensor  # [pages, page size, D]
    _: KW_ONLY
    v_dim: int = 512
    scale: torch.Tensor | float | None = None  # of `kv` alone: one number, or [pages, page size, groups]
    rope: torch.Tensor | None = None  # [pages, page size, r]

    def __post_init__(self) -> None:
        _check_rows(self.kv)
        if self.rope is not None:
            _check_rope(self.rope, self.kv)
        check_row_sizes(self.dim, self.v_dim)
        if self.kv.dtype in EIGHT_BIT:
            check_scale("scale", self.scale)
            if isinstance(self.scale, torch.Tensor):
                _check_scale_shape(self.scale, self.kv)
        else:
            check_no_scales(self.kv.dtype, {"scale": self.scale})
        tensors = {"kv": self.kv, "scale": self.scale, "rope": self.rope}
        checks.check_same_device({name: x for name, x in tensors.items() if isinstance(x, torch.Tensor)})

    @property
    def dim(self) -> int:
        """The values in a row, those of `rope` included."""
        return self.kv.shape[2] + (0 if self.rope is None else self.rope.shape[2])

    @property
    def group_scales(self) -> torch.Tensor | None:
        """`scale`, unless it is static or absent."""
        return self.scale if isinstance(self.scale, torch.Tensor) and self.scale.ndim == 3 else None


def check_row_sizes(dim: int, v_dim: int) -> None:
    checks.check_positive("v_dim", v_dim)
    if v_dim > MAX_HEAD_DIM:
        raise ValueError(f"v_dim is {v_dim}, but must be from 1 to {MAX_HEAD_DIM}")
    if not v_dim <= dim <= v_dim + MAX_LATENT_TAIL:
        raise ValueError(
            f"a row has {dim} values and v_dim is {v_dim}, but a row must hold the value, "
            f"and at most {MAX_LATENT_TAIL} more"
        )


def _check_rows(kv: torch.Tensor) -> None:
    checks.check_type("kv", kv, torch.Tensor, "a tensor")
    checks.check_dtype("kv", kv.dtype, CACHE_DTYPES)
    if kv.ndim != 3 or kv.numel() == 0 or kv.shape[1] > MAX_ROWS:
        raise ValueError(
            f"kv must be [pages, page_size, D] and not empty, with pages of at most 2²⁹, but is {list(kv.shape)}"
        )


def _check_rope(rope: torch.Tensor, kv: torch.Tensor) -> None:
    checks.check_type("rope", rope, torch.Tensor, "a tensor", optional=True)
    checks.check_dtype("rope", rope.dtype, (torch.float16, torch.bfloat16))
    if kv.dtype not in EIGHT_BIT and rope.dtype != kv.dtype:
        raise TypeError(f"rope is {rope.dtype} but kv is {kv.dtype}; they must have one dtype, unless kv has 8 bits")
    if not _has_each_slot(rope, kv):
        raise ValueError(
            f"rope must be [pages, page_size, r] = [{kv.shape[0]}, {kv.shape[1]}, r], not {list(rope.shape)}"
        )


def _check_scale_shape(scale: torch.Tensor, kv: torch.Tensor) -> None:
    is_static = scale.ndim <= 1 and scale.numel() == 1
    if not is_static and not (_has_each_slot(scale, kv) and kv.shape[2] % scale.shape[2] == 0):
        raise ValueError(
            f"scale must be one number, or [pages, page_size, G] = [{kv.shape[0]}, {kv.shape[1]}, G] where G divides "
            f"kv's {kv.shape[2]} codes, but has shape {list(scale.shape)}"
        )


def _has_each_slot(part: torch.Tensor, kv: torch.Tensor) -> bool:
    return part.ndim == 3 and tuple(part.shape[:2]) == tuple(kv.shape[:2]) and part.shape[2] > 0
