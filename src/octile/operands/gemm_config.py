"""A caller's say in how a GEMM is tiled."""

from dataclasses import dataclass

from octile.operands.checks import check_choice, check_positive, checked_extents

_MOST_SWIZZLE = 2**30  # kernels count tiles in int32


@dataclass(frozen=True)
class GemmConfig:
    """Choices for `gemm`'s kernel. Whatever is None is chosen for you; a config that cannot run is refused.

    Attributes:
        tile: `(M, N, K)` of the block that one program computes in one step.
        warps: How many warps multiply.
        stages: How many steps' operands shared memory holds.
        swizzle: How many tiles tall the bands are in which the output is walked, which decides what stays in L2.
        unit: `"tensor"` for tensor cores, or `"simt"` for none: FMA for floats and DP4A for int8.

    >>> GemmConfig(tile=(128, 128, 64), stages=4).warps is None
    True
    """

    tile: tuple[int, int, int] | None = None
    warps: int | None = None
    stages: int | None = None
    swizzle: int | None = None
    unit: str | None = None

    def __post_init__(self) -> None:
        if self.tile is not None:  # a list becomes a tuple, since plans are cached by config
            object.__setattr__(self, "tile", checked_extents("tile", self.tile, ("M", "N", "K")))
        for name, count in (("warps", self.warps), ("stages", self.stages), ("swizzle", self.swizzle)):
            if count is not None:
                check_positive(name, count)
        if self.swizzle is not None and self.swizzle > _MOST_SWIZZLE:
            raise ValueError(f"swizzle is {self.swizzle}, but may be at most {_MOST_SWIZZLE}")
        check_choice("unit", self.unit, ("tensor", "simt", None))
