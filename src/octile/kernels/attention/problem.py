"""What of an attention call decides its kernels: the `Problem` that is compiled in, and the route to prefill or decode.

Lengths, batch sizes and strides are never part of a `Problem`.
"""

from typing import NamedTuple

import torch

from octile.kernels.attention.arguments import AttentionArgs
from octile.kernels.attention.scales import varies
from octile.kernels.common.quant import quant_name
from octile.runtime.kernel import short_name
from octile.runtime.plans.slots import larger, smaller


class Problem(NamedTuple):
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of Q, K and V
    out_dtype: torch.dtype
    dim: int
    v_dim: int
    packed: bool
    paged: bool
    causal: bool
    window: bool
    score_flags: tuple[str, ...]  # `ScoreOptions.flags`
    query_hook: bool
    score_hook: bool
    mask_hook: bool
    dropout: bool
    column_major_v: bool
    key_scales: bool  # one for each token
    int8_probs: bool
    interleaved: bool
    hadamard: bool
    indices: bool
    block_size: int  # of `blocks`; 0 without
    lse: bool
    quant: str
    bias_bytes: int  # of one element; 0 with no bias or mask
    # The Hopper prefill kernel alone sets these.
    splitkv: bool = False  # it follows a work list
    page_loads: str = ""  # how a paged cache reaches shared memory: "tma", "codes" or "gather"

    @property
    def bytes_by_score(self) -> int:
        """What the main loop may read from memory for each score, and so needs room for."""
        return self.bias_bytes + 4 * (self.score_hook or self.mask_hook)

    def kernel_name(self, family: str, block_m: int, block_n: int) -> str:
        types = "x".join(dict.fromkeys(map(short_name, self.dtypes)))
        types += "" if self.out_dtype == self.dtypes[0] else f"_to_{short_name(self.out_dtype)}"
        dims = f"d{self.dim}" + ("" if self.v_dim == self.dim else f"v{self.v_dim}")
        features: list[str] = []
        for name, value in self._asdict().items():
            features += self.score_flags if name == "score_flags" else [name] * (value is True)
        features += [f"blocks{self.block_size}"] * (self.block_size > 0)
        return "_".join(filter(None, (family, types, dims, f"{block_m}x{block_n}", *features, self.quant)))


def has_column_major_v(args: AttentionArgs) -> bool:
    return args.v.stride(2) == 1 and args.v.stride(3) != 1 and args.v.shape[3] > 1 and args.v.numel() > 0


def problem_of(args: AttentionArgs) -> Problem:
    return Problem(
        (args.q.dtype, args.k.dtype, args.v.dtype),
        args.out.dtype,
        args.q.shape[3],
        args.v.shape[3],
        args.packed,
        paged=args.pages is not None,
        causal=args.right == 0,
        window=args.left is not None or bool(args.right),
        score_flags=args.scores.flags,
        query_hook=args.hooks.query is not None,
        score_hook=args.hooks.score is not None,
        mask_hook=args.hooks.mask is not None,
        dropout=args.dropout is not None,
        column_major_v=has_column_major_v(args),
        key_scales=varies(args.scales.k, 2) and not args.pages_keys,
        int8_probs=args.int8_probs,
        interleaved=args.panels is not None,
        hadamard=args.hadamard_cache,
        indices=args.indices is not None,
        block_size=0 if args.blocks is None else args.blocks.size,
        lse=args.lse is not None,
        quant=quant_name(args.quant),
        bias_bytes=0 if args.scores.bias is None else args.scores.bias.itemsize,
    )


# --- Routing. The host goes by shapes and hints, never by the lengths on the device.

FEW_QUERIES = 16
_FEW_KEYS = 64  # they are one step of any kernel, and not worth the decode kernel's second launch
_WIDE_HEAD, _WIDE_ROWS = 512, 64  # the latter are the tokens × heads in a tile of such heads
_FEW_TILES, _FEW_SPARSE_TILES = 192, 384  # up to which whole tiles would leave many SMs idle. Stream-K pads causal ones
_KEYS_FOR_A_TURN = 4  # for each query


class Route(NamedTuple):
    """Which kernels a call launches. With both, each sequence goes to one of them by its number of queries."""

    decodes: bool
    prefills: bool


def _hint(args: AttentionArgs) -> int | None:
    return args.max_length if args.max_length is not None and args.max_length > 0 else None


def longest_query(args: AttentionArgs) -> int:
    """The most queries in a sequence, as far as the host can tell."""
    rows = args.q.shape[2]
    if not args.packed:
        return rows
    return smaller(_hint(args) or (1 if rows <= args.sequences else rows), rows)


def has_wide_heads(args: AttentionArgs) -> bool:
    """Whether Hopper would run the call in its latent kernel."""
    return args.latent is not None or bool(args.q.shape[3] == args.v.shape[3] == _WIDE_HEAD)


def _has_few_tiles(args: AttentionArgs, rows_each: int, most: int) -> bool:
    """Every sequence counts as the longest, as it does in the combine kernel's grid."""
    return bool(args.sequences * longest_query(args) * rows_each <= most * _WIDE_ROWS)


def route_of(args: AttentionArgs) -> Route:
    if args.splits is not None:
        return Route(args.splits > 1, args.splits == 1)
    if args.indices is not None:  # every token is as much work, whatever its sequence
        splits = _has_few_tiles(args, larger(args.q.shape[1], _WIDE_ROWS), _FEW_SPARSE_TILES)
        return Route(splits, not splits)
    few_keys = args.pages is None and args.k.shape[2] <= _FEW_KEYS * (args.sequences if args.packed else 1)
    if few_keys or args.encoder or any(x is not None for x in (args.compute, args.probs_scale, args.blocks)):
        return Route(False, True)
    if longest_query(args) <= FEW_QUERIES:
        return Route(True, False)
    is_turn = has_wide_heads(args) and args.k.shape[2] >= _KEYS_FOR_A_TURN * longest_query(args)
    if is_turn and _has_few_tiles(args, args.q.shape[1], _FEW_TILES):  # their prefill kernels never split keys
        return Route(True, False)
    return Route(args.packed and args.pages is not None, True)


def query_limit(args: AttentionArgs) -> int:
    """The most queries that a sequence can have and still go to the decode kernel, whatever the hint."""
    return FEW_QUERIES if route_of(args).prefills else args.q.shape[2]


def most_queries(args: AttentionArgs) -> int:
    """The number of queries to size the decode kernel's tiles for. A sequence with more takes several tiles."""
    if route_of(args).prefills:
        return 1
    return -(-args.q.shape[2] // larger(args.sequences, 1)) if args.packed and not _hint(args) else longest_query(args)
