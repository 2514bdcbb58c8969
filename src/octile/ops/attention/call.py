"""The declarations of the attention functions, and every check of a call that needs no values."""

from functools import partial
from typing import Annotated, Any, NamedTuple

import torch

from octile.kernels.attention.arguments import PANEL_WIDTH, AttentionArgs, Pages, Panels
from octile.kernels.attention.score_options import ScoreOptions
from octile.operands import checks
from octile.operands.blocks import Blocks
from octile.operands.checks import ForBackward, Written, one_of
from octile.operands.dropout import Dropout
from octile.operands.latent_tensors import LatentTensors
from octile.operands.limits import MAX_HEAD_DIM, MAX_LATENT_TAIL, MAX_ROWS, MAX_SCALE
from octile.operands.page_layouts import STATIC, as_panels, as_token_scales, extents_of
from octile.operands.paged_tensors import PagedTensors
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.operands.variant import Variant
from octile.ops.attention import features, sparsity
from octile.ops.attention.features import Operand
from octile.ops.attention.layouts import INTERLEAVED, Layout, as_bhsd, check_rank
from octile.ops.attention.sequences import as_one_sequence
from octile.ops.core.backends import Backend
from octile.ops.core.indices import check_sequence_shapes, count_packed
from octile.runtime.plans.slots import fixed

_MAX_TILES = 2**30  # kernels number them in int32
_LEAST_TILE_ROWS = 32
# Each layout's ranks, its axis of three, and its shape in words.
_FUSED_LAYOUTS = {
    "t3hd": ((4, 5), -3, "[T, 3, H, D] or [B, S, 3, H, D]"),
    "th3d": ((4,), -2, "[T, H, 3, D]"),
    INTERLEAVED: ((5,), -5, "[3, H, D / 32, T, 32]"),
}
FusedLayout = Annotated[str, one_of(*_FUSED_LAYOUTS)]
Align = Annotated[str, one_of("bottom_right", "top_left")]
SkipShort = Annotated[int, partial(checks.check_int, least=0)]


class Options(NamedTuple):
    """The keywords that the three functions share. `attention` describes them."""

    scale: float | None = None
    causal: bool = False
    return_lse: bool = False
    window: tuple[int | None, int | None] | None = None
    align: Align = "bottom_right"
    scores: ScoreOptions = ScoreOptions()
    variant: Variant | None = None
    dropout: Dropout | None = None
    skip_short: SkipShort = 0
    splits: Annotated[int | None, checks.check_positive] = None
    compute: torch.dtype | None = None
    hadamard: bool = False
    probs_scale: float | None = None
    quant: Quant | None = None
    out: Written[torch.Tensor | Quantized | None] = None
    out_dtype: torch.dtype | None = None
    lse_out: Written[torch.Tensor | None] = None
    backend: Backend = None


class Inputs(NamedTuple):
    """What each function's own arguments come to."""

    q: Operand
    k: Operand
    v: Operand
    layout: str
    q_seqs: Sequences
    k_seqs: Sequences
    encoder: bool = False
    paged: "PagedCall | LatentCall | None" = None
    blocks: Blocks | None = None


class DenseCall(NamedTuple):
    q: torch.Tensor | Quantized
    k: torch.Tensor | Quantized
    v: torch.Tensor | Quantized
    layout: Layout = "bshd"
    q_seqs: Sequences | None = None
    k_seqs: Sequences | None = None
    blocks: Blocks | None = None
    options: Options = Options()
    deterministic: ForBackward = False

    def inputs(self) -> Inputs:
        q, k, v = operands = [features.operand_of(name, value) for name, value in zip("qkv", self[:3], strict=True)]
        for operand in operands:
            check_rank(operand.name, operand.data)
        features.check_mix(q, k, v)
        for name, data, *_ in (k, v):
            if data.ndim != q.data.ndim:
                raise ValueError(
                    f"{name} is {data.ndim}-D but q is {q.data.ndim}-D; all must be batched, or all packed"
                )
        checks.check_shape("v", v.data, (*k.data.shape[:-1], v.data.shape[-1]))
        if k.data.shape[-1] != q.data.shape[-1]:
            raise ValueError(f"k's head size is {k.data.shape[-1]} but q's is {q.data.shape[-1]}; they must be equal")
        return Inputs(q, k, v, self.layout, self.q_seqs or Sequences(), self.k_seqs or Sequences(), blocks=self.blocks)


class PackedCall(NamedTuple):
    qkv: torch.Tensor | Quantized
    seqs: Sequences | None = None
    layout: FusedLayout = "t3hd"
    options: Options = Options()
    deterministic: ForBackward = False

    def inputs(self) -> Inputs:
        qkv, (ranks, axis, described) = features.operand_of("qkv", self.qkv), _FUSED_LAYOUTS[self.layout]
        data, scale, interleaved = qkv.data, qkv.scale, self.layout == INTERLEAVED
        panels_fit = not interleaved or (data.ndim == 5 and data.shape[2] > 0 and data.shape[4] == PANEL_WIDTH)
        if data.ndim not in ranks or data.shape[axis] != 3 or not panels_fit:
            raise ValueError(f"qkv must be {described} for layout={self.layout!r}, but has shape {list(data.shape)}")
        scales = [scale] * 3
        if isinstance(scale, torch.Tensor) and scale.ndim >= -axis:
            scales = [scale.select(axis, 0 if scale.shape[axis] == 1 else part) for part in range(3)]
        q, k, v = (qkv._replace(data=data.select(axis, part), scale=scales[part]) for part in range(3))
        seqs = self.seqs or Sequences()
        return Inputs(q, k, v, INTERLEAVED if interleaved else "bshd", seqs, seqs, encoder=True)


class PagedCall(NamedTuple):
    q: torch.Tensor | Quantized
    cache: PagedTensors
    page_table: torch.Tensor
    lengths: torch.Tensor
    layout: Layout = "bshd"
    q_seqs: Sequences | None = None
    indices: torch.Tensor | None = None
    options: Options = Options()

    def inputs(self) -> Inputs:
        """The cache has checked itself."""
        if self.indices is not None:
            raise ValueError("indices needs a LatentCache, but cache is a PagedCache; give a bool bias instead")
        if (compute := self.options.compute) is not None:
            raise ValueError(f"compute={compute} is not for paged_attention; use a cache of 8 bits instead")
        if self.options.hadamard:
            raise ValueError("hadamard=True is not for paged_attention; give it to the PagedCache instead")
        q, cache = features.operand_of("q", self.q), self.cache
        if cache.hadamard and q.scale is not None:
            raise TypeError(f"q is {q} but cache.hadamard is True, which transforms q; q must hold floats")
        k = Operand("cache.k", cache.k, cache.k_scale, "cache.k_scale")
        v = Operand("cache.v", cache.v, cache.v_scale, "cache.v_scale")
        check_rank("q", q.data)
        if (q.scale is not None or k.scale is None) and q.data.dtype != k.data.dtype:
            others = "" if k.scale is None else ", or q must hold floats"
            raise TypeError(f"q is {q} but cache.k is {k.data.dtype}; they must have one dtype{others}")
        return Inputs(q, k, v, self.layout, self.q_seqs or Sequences(), Sequences(lengths=self.lengths), paged=self)

    def pages(self, q: torch.Tensor, sequences: int) -> Pages:
        """q is `[batch, heads, rows, dim]`."""
        cache, table = self.cache, self.page_table
        _, page_size, heads, dim = extents_of(cache.k, cache.k_layout)
        _check_table(table, self.lengths, sequences, page_size)
        if dim != q.shape[3]:
            raise ValueError(f"cache.k's head size is {dim} but q's is {q.shape[3]}; they must be equal")
        if q.shape[1] % heads:
            raise ValueError(f"the cache has {heads} heads, which must divide q's {q.shape[1]}")
        k, v = as_panels(cache.k, cache.k_layout), as_panels(cache.v, cache.v_layout)
        if cache.scale_layout is None or cache.scale_layout == STATIC:
            return Pages(table, k, v)
        scales: list[Any] = [cache.k_scale, cache.v_scale]
        return Pages(table, k, v, *(as_token_scales(scale, cache.scale_layout, k) for scale in scales))


class LatentCall(NamedTuple):
    """`paged_attention` over a `LatentCache`. One operator has too few parameters for both kinds of cache."""

    q: torch.Tensor | Quantized
    cache: LatentTensors
    page_table: torch.Tensor
    lengths: torch.Tensor
    layout: Layout = "bshd"
    q_seqs: Sequences | None = None
    indices: torch.Tensor | None = None
    options: Options = Options()

    def inputs(self) -> Inputs:
        """The cache has checked itself."""
        q, kv, options = features.operand_of("q", self.q), self.cache.kv, self.options
        refused = {
            "compute": options.compute is not None,
            "hadamard": options.hadamard,
            "probs_scale": options.probs_scale is not None,
            "variant.query": options.variant is not None and options.variant.query is not None,
        }
        for name, given in refused.items():
            if given:
                raise ValueError(f"{name} is not for a LatentCache; leave it out")
        check_rank("q", q.data)
        if q.scale is not None:
            raise TypeError(f"q is {q}, but over a LatentCache it must hold floats")
        if self.cache.scale is None and q.data.dtype != kv.dtype:
            raise TypeError(f"q is {q} but cache.kv is {kv.dtype}; they must have one dtype")
        rows = Operand("cache.kv", kv)  # its scale stays with the cache, since it does not apply to all of a row
        return Inputs(
            q, rows, rows, self.layout, self.q_seqs or Sequences(), Sequences(lengths=self.lengths), paged=self
        )

    def pages(self, q: torch.Tensor, sequences: int) -> Pages:
        """q is `[batch, heads, rows, dim]`. K and V are one element each, in the shapes of whole keys and values."""
        cache, (pages, page_size, _) = self.cache, self.cache.kv.shape
        _check_table(self.page_table, self.lengths, sequences, page_size)
        if cache.dim != q.shape[3]:
            raise ValueError(f"the cache's rows have {cache.dim} values but q's heads {q.shape[3]}; they must be equal")
        k, v = (cache.kv.as_strided((pages, 1, 1, page_size, dim), (0,) * 5) for dim in (q.shape[3], cache.v_dim))
        return Pages(self.page_table, k, v)


Call = DenseCall | PackedCall | PagedCall | LatentCall


def checked_args(inputs: Inputs, options: Options) -> AttentionArgs:
    """Check every limit, before there is an output. Until there is, q stands in for it."""
    if options.scale is not None and not abs(options.scale) <= MAX_SCALE:
        raise ValueError(f"scale must be a finite fp32 number, not {options.scale}")
    _check_splits(options, inputs)
    _check_tree(options)
    q, packed = as_bhsd(inputs.q.data, inputs.layout), inputs.q.data.ndim == 3 or inputs.layout == INTERLEAVED
    sequences = _count_sequences(inputs, packed, q.shape[0])
    pages = None if inputs.paged is None else inputs.paged.pages(q, sequences)
    if pages is None:
        k, v = as_bhsd(inputs.k.data, inputs.layout), as_bhsd(inputs.v.data, inputs.layout)
    else:
        k, v = _as_all_keys(pages.k, pages.table), _as_all_keys(pages.v, pages.table)
    latent = inputs.paged if isinstance(inputs.paged, LatentCall) else None
    _check_sizes(q, k, v, sequences, MAX_HEAD_DIM + (0 if latent is None else MAX_LATENT_TAIL))

    left, right = options.window or (None, None)
    args = AttentionArgs(
        q,
        k,
        v,
        out=q,
        lse=None,
        q_seqs=inputs.q_seqs,
        k_seqs=inputs.k_seqs,
        packed=packed,
        sequences=sequences,
        scale=q.shape[3] ** -0.5 if options.scale is None else options.scale,
        left=_reach(left),
        right=0 if options.causal else _reach(right),
        bottom_right=options.align == "bottom_right",
        skip_short=min(options.skip_short, MAX_ROWS),
        encoder=inputs.encoder,
        max_length=inputs.q_seqs.max_length,
        panels=Panels(*(x.data for x in (*inputs[:3], inputs.q))) if inputs.layout == INTERLEAVED else None,
        pages=pages,
        splits=None if options.splits is None else min(options.splits, MAX_ROWS),
        hooks=features.checked_hooks(options.variant),
        compute=options.compute,
        hadamard=inputs.paged.cache.hadamard if isinstance(inputs.paged, PagedCall) else options.hadamard,
        probs_scale=options.probs_scale,
        latent=None if latent is None else latent.cache,
    )
    args = args._replace(scores=options.scores.checked(args), dropout=features.checked_dropout(options.dropout, args))
    if latent is not None and latent.indices is not None:
        args = args._replace(indices=sparsity.checked_indices(latent.indices, args))
    if inputs.blocks is not None:
        args = args._replace(blocks=sparsity.checked_blocks(inputs.blocks, args))
    args = features.with_scales(args, inputs[:3], inputs.layout)
    return as_one_sequence(args) if packed and inputs.q_seqs.starts is None else args


def _reach(bound: int | None) -> int | None:
    """How many keys a query sees on one side of its diagonal."""
    return bound if bound is not None and 0 <= bound < MAX_ROWS else None


def _check_table(table: torch.Tensor, lengths: torch.Tensor, sequences: int, page_size: int) -> None:
    checks.check_dtype("lengths", lengths.dtype, checks.INDICES)
    checks.check_shape("lengths", lengths, (sequences,))
    checks.check_dtype("page_table", table.dtype, checks.INDICES)
    if table.ndim != 2 or table.shape[0] != sequences:
        raise ValueError(
            f"page_table must have shape [{sequences}, width], a row for each sequence, not {list(table.shape)}"
        )
    if (width := table.shape[1]) * page_size > MAX_ROWS:
        raise ValueError(
            f"page_table has {width} columns for pages of {page_size}, but may span at most {MAX_ROWS} keys"
        )


def _check_splits(options: Options, inputs: Inputs) -> None:
    conflicts = {
        "compute": options.compute is not None,
        "probs_scale": options.probs_scale is not None,
        "layout='interleaved'": inputs.layout == INTERLEAVED,
        "blocks": inputs.blocks is not None,
    }
    for name, given in conflicts.items():
        if given and options.splits is not None and options.splits > 1:
            raise ValueError(f"splits={options.splits} conflicts with {name}, which never divides keys; use 1 or None")


def _check_tree(options: Options) -> None:
    if options.scores.tree is None:
        return
    if options.causal:
        raise ValueError("tree conflicts with causal=True: the tree alone says which drafts a query sees")
    if options.align != "bottom_right":
        raise ValueError(f"tree conflicts with align={options.align!r}: the drafts are a sequence's last keys")


def _count_sequences(inputs: Inputs, packed: bool, batches: int) -> int:
    if inputs.encoder and inputs.q_seqs.starts is None and inputs.q_seqs.lengths is None:
        return batches
    name = "seqs" if inputs.encoder else "q_seqs"
    count = count_packed(name, inputs.q_seqs) if packed else batches
    check_sequence_shapes(name, inputs.q_seqs, count, packed)
    if inputs.paged is None and not inputs.encoder:
        check_sequence_shapes("k_seqs", inputs.k_seqs, count, packed)
    return count


def _as_all_keys(panels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """What `Pages` puts in the place of k or v: one element, in the shape of all the keys that a table can name."""
    _, heads, count, page_size, width = panels.shape
    return panels.as_strided((1, heads, table.shape[1] * page_size, count * width), (0, 0, 0, 0))


def _check_sizes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sequences: int, widest: int) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not 1 <= fixed(tensor.shape[3]) <= widest:  # the tiles are made for it
            raise ValueError(f"{name}'s head size is {tensor.shape[3]}, but must be from 1 to {widest}")
    for axis, counted in enumerate(("batch entries", "heads")):
        ours, theirs = q.shape[axis], k.shape[axis]
        if ours != theirs and (theirs == 0 or ours % theirs):
            raise ValueError(f"k and v have {theirs} {counted}, which must divide q's {ours}")
    for name, tensor in (("q", q), ("k", k)):
        if tensor.shape[2] > MAX_ROWS:
            raise ValueError(f"{name} has {tensor.shape[2]} tokens, but may have at most {MAX_ROWS}")
    batches, heads, rows, _ = q.shape
    tiles = heads * (batches * -(-rows // _LEAST_TILE_ROWS) + sequences)
    # Under torch.compile this waits for run time, or every graph would get a guard on the product of its sizes.
    if not isinstance(tiles, torch.SymInt) and tiles >= _MAX_TILES:
        raise ValueError(
            f"q has {heads} heads and {batches * rows} tokens in {sequences} sequences, which may take "
            f"{tiles} tiles, but must take fewer than {_MAX_TILES}; split the call"
        )
