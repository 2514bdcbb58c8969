"""The calls behind version 1's attention, decode, encoder and merge kernels."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch

from octile.runtime.calls import Operand, PublicCall, TensorSpec, operand, public_call, tensor
from octile.runtime.packs.version1.specs import (
    VECTOR_BYTES,
    Guess,
    Helpers,
    OldKernel,
    Result,
    dtype_of,
    is_aligned,
    laid_out,
    matrix,
    results,
    size,
)

_PAGE_SIZE, _PAGES = 16, 64
_PAGE_SIZES = _PAGE_SIZE, 64, 8  # which version 1 did not compile in
_PANEL = 32
_WIDEST_HEAD = 512
_WIDEST_ROW = 2 * 8192  # wider rows all get the same second pass
_MIXES = ("", "qkv", "qk", "kv")  # of Quantized operands


class _Stored(NamedTuple):
    """Q, K or V in memory."""

    dtype: torch.dtype
    aligned: bool = True
    page_layout: str = "phsd"
    scale: Any = ()


class _Inputs(NamedTuple):
    q: _Stored
    k: _Stored
    v: _Stored
    compute: torch.dtype | None = None


class _Sizes(NamedTuple):
    batch: int
    queries: int  # of each sequence
    keys: int
    group: int = 1  # query heads for each KV head
    splits: int | None = None
    skip_short: int = 0
    page_size: int = _PAGE_SIZE


def guess(kernel: OldKernel, helpers: Helpers) -> Guess:
    spec = _Attention(kernel, helpers)
    choices = product(spec.inputs(), spec.results(), spec.records())
    calls = [call for inputs, (result, lse), record in choices for call in spec.calls(inputs, result, lse, record)]
    if kernel.backend and spec.dim == spec.v_dim == _WIDEST_HEAD:  # Hopper takes them now, unless told otherwise
        calls += [_without(call, "backend") for call in calls]
    if spec.terms.factors.lift and kernel.on_hopper and kernel.role == "prefill":  # it rounded P to fp8 by default
        calls += [_without(call, "probs_scale") for call in calls]
    return Guess(kernel, calls)


def _without(call: PublicCall, name: str) -> PublicCall:
    return PublicCall(call.function, tuple(item for item in call.arguments if item[0] != name))


def _stored(argument: Any, scale: Any = ()) -> _Stored:
    if hasattr(argument, "chunks"):  # TMA descriptors
        return _Stored(dtype_of(argument.chunks[0]), scale=scale)
    if getattr(argument, "in_runs", False):
        return _Stored(dtype_of(argument.tensor.pointer), True, "phds", scale)
    strided = getattr(argument, "tensor", argument)
    layout = "phdsx" if strided.panel_width else "phsd"
    return _Stored(dtype_of(strided.pointer), is_aligned(strided.pointer), layout, scale)


def _count_heads(result: Result, dim: int) -> int:
    return next(heads for heads in range(2, _WIDEST_ROW // dim + 32) if result.suits_width(heads * dim))


def _by_score(spec: Any, dtype: torch.dtype, *shape: int) -> TensorSpec:
    return laid_out(dtype, shape, spec.vector != 1, spec.tensor.column == 1)


def _scalar(kind: Any) -> TensorSpec | int:
    return tensor(kind, 1) if isinstance(kind, torch.dtype) else 1


class _Attention:
    """What one prefill, encoder or decode kernel says of its call."""

    def __init__(self, kernel: OldKernel, helpers: Helpers) -> None:
        self.kernel, self.helpers = kernel, helpers
        self.operands, self.work, self.terms = kernel.args.operands, kernel.args.work, kernel.args.terms
        self.table, self.packed = getattr(self.operands, "table", ()), bool(self.work.packed)
        self.is_encoder, self.interleaved = kernel.role == "encoder", kernel.has("interleaved")
        self.dim = size(kernel.config.dim, _WIDEST_HEAD)
        self.v_dim = size(getattr(kernel.config, "v_dim", None) or self.operands.v.dim, _WIDEST_HEAD)
        # Dropout always needs a divisor. Otherwise one shows that V has a scale.
        self.divides = bool(self.terms.factors.divisor) and not self.terms.dropout

    def inputs(self) -> list[_Inputs]:
        """The caller's operands. Helper kernels may have quantized, dequantized or transposed them on the way."""
        terms, operands = self.terms, self.operands
        q = _stored(self.kernel.args.q if hasattr(self.kernel.args, "q") else operands.q, terms.q_scale)
        k = _stored(operands.k, getattr(operands, "k_scale", ()) or terms.k_scale)
        v = _stored(operands.v, getattr(operands, "v_scale", ()) or terms.v_scale)
        found = self._before_compute(q, k, v)
        if not (k.scale and k.scale.by_page):
            found += self._before_dequantizing(q, k, v)
        return found

    def _before_compute(self, q: _Stored, k: _Stored, v: _Stored) -> list[_Inputs]:
        if v.dtype.itemsize != 2 or not (q.scale and k.scale) or self.table:
            return []
        if not k.scale.by_page and not (self.work.window.left or (self.work.k_spans and any(self.work.k_spans[:2]))):
            return []
        passes = self.helpers.of(
            self.kernel, "compute", lambda c, x: (c.dim, dtype_of(x.x.pointer)) == (self.dim, v.dtype)
        )
        stored = dict.fromkeys(_stored(each.args.x) for each in passes)
        return [_Inputs(q_source, k_source, v, q.dtype) for q_source, k_source in product(stored, stored)]

    def _before_dequantizing(self, q: _Stored, k: _Stored, v: _Stored) -> list[_Inputs]:
        uses_tma = self.kernel.on_hopper and self.kernel.role != "decode"
        dense_prefill = uses_tma and not self.table and not self.is_encoder
        real_queries = self.terms.variant.query or (k.scale and k.scale.by_channel) or (uses_tma and self.table)
        qs = [q, *self._codes_of(q, self.dim, uses_tma)] if real_queries and q.dtype == torch.bfloat16 else [q]
        ks = [k, *self._codes_of(k, self.dim, True)] if uses_tma and not self.table and q.dtype.itemsize > 1 else [k]
        vs = [v]
        if dense_prefill and v.dtype.itemsize == 1:
            passes = self.helpers.of(self.kernel, "transpose", lambda c, x: (c.dim, x.work) == (self.v_dim, self.work))
            vs = [v._replace(aligned=is_aligned(each.args.v.pointer)) for each in passes]
        elif dense_prefill:
            codes = self._codes_of(v, self.v_dim, False, by_channel=True)
            vs = [each for each in codes if not each.scale] if self.divides else [v, *codes]
        if self.is_encoder:  # V is never dequantized here, so it shows what the fused tensor is
            return [_Inputs(v, v, v)]
        # Each helper kernel depends on one operand, so it is enough to use each choice once.
        found, used = [], set[tuple[int, _Stored]]()
        for inputs in product(qs, ks, vs):
            if self._is_a_mix(*inputs) and not used.issuperset(enumerate(inputs)):
                used.update(enumerate(inputs))
                found.append(_Inputs(*inputs))
        return found

    def _codes_of(self, stored: _Stored, dim: int, aligned: bool, by_channel: bool = False) -> list[_Stored]:
        def fits(config: Any, args: Any) -> bool:
            return (
                (config.dim, dtype_of(args.out.pointer)) == (_PANEL if self.interleaved else dim, stored.dtype)
                and (is_aligned(args.codes.pointer) or not aligned)
                and (by_channel or not (args.scale and args.scale.by_channel))
            )

        passes = self.helpers.of(self.kernel, "dequantize", fits)
        return list(dict.fromkeys(_stored(each.args.codes, each.args.scale) for each in passes))

    def _is_a_mix(self, q: _Stored, k: _Stored, v: _Stored) -> bool:
        mix = "".join(name for name, each in zip("qkv", (q, k, v), strict=True) if each.dtype.itemsize == 1)
        return mix in _MIXES and ("q" not in mix or q.dtype == k.dtype)

    def results(self) -> Iterator[tuple[Result, bool]]:
        """Each way in which the output may have been stored, and whether there was an LSE."""
        spans = self.work.q_spans

        def combines(config: Any, args: Any) -> bool:
            shared = (
                getattr(args.terms, name) == getattr(self.terms, name) for name in ("scaling", "sinks", "factors")
            )
            return (config.v_dim, args.work, args.terms.v_scale) == (self.v_dim, self.work, self.terms.v_scale) and all(
                shared
            )

        def follows(config: Any, args: Any) -> bool:
            same_rows = args.written.spans[:2] == spans[:2] if args.written else not any(spans[:3])
            return same_rows and config.block in (0, self.v_dim) and bool(args.out.interleave) == self.interleaved

        writers = self.helpers.of(self.kernel, "combine", combines) if self.kernel.role == "decode" else [self.kernel]
        for stores in dict.fromkeys(each.args.results for each in writers):
            out, is_dynamic = _stored(stores.out), stores.quantizer and not stores.quantizer.static
            group = self.v_dim if is_dynamic and not self.interleaved else None
            first = Result(out.dtype, out.aligned, stores.quantizer, group)
            for result in results(first, self.kernel, self.helpers, follows, [self.v_dim - 1 or 2]):
                yield result, bool(stores.lse)

    def records(self) -> list[Any]:
        """Each `Dropout.record` that the call may have had."""
        ours = self.terms.dropout, self.work.packed, self.work.window
        passes = self.helpers.of(self.kernel, "record", lambda _, x: (x.dropout, x.work.packed, x.work.window) == ours)
        return list(dict.fromkeys(each.args.record for each in passes)) or [None]

    def calls(self, inputs: _Inputs, result: Result, lse: bool, record: Any) -> Iterator[PublicCall]:
        one_head = self.interleaved and result.is_dynamic and result.second_pass is None
        kv_heads = 1 if one_head else _count_heads(result, self.v_dim)
        page_sizes = _PAGE_SIZES if self.table else (_PAGE_SIZE,)
        for each, page_size in product(self._sizes(one_head), page_sizes):
            sizes = each._replace(page_size=page_size)
            heads, tokens = kv_heads * sizes.group, sizes.batch * sizes.queries
            rows = (tokens,) if self.packed or self.interleaved else (sizes.batch, sizes.queries)
            function, tensors = self._tensors(inputs, sizes, rows, heads, kv_heads)
            options = self._options(sizes, heads, rows[-1], record)
            options |= {"compute": inputs.compute, "return_lse": lse, "quant": result.quant(heads * self.v_dim)}
            flat = (*rows, heads * self.v_dim)
            shape = flat if result.quantizer else (*rows, heads, self.v_dim)
            out = result.out((heads, self.dim // _PANEL, tokens, _PANEL) if self.interleaved else shape, flat)
            # Only an output that the call allocates has its padding filled, by the encoder kernel or by a helper.
            fills_padding = self.is_encoder and self.kernel.args.deal.fills_padding
            # Version 1 launched neither for a call with a dropout record.
            if fills_padding or record or self._may_allocate(result, lse, sizes):
                yield public_call(function, **tensors, **options, out_dtype=None if result.quantizer else result.dtype)
            if not fills_padding:
                yield public_call(function, **tensors, **options, out=out)

    def _may_allocate(self, result: Result, lse: bool, sizes: _Sizes) -> bool:
        if not (sizes.skip_short or any(self.work.q_spans[:2])):
            return result.aligned
        ours = self.packed, result.dtype, lse, self.work.q_spans[:2], bool(sizes.skip_short)

        def fits(config: Any, args: Any) -> bool:
            spans = args.spans
            return (config.packed, dtype_of(args.out.pointer), bool(args.lse), spans[:2], bool(spans.skipped)) == ours

        return bool(self.helpers.of(self.kernel, "padding", fits))

    def _sizes(self, one_head: bool) -> list[_Sizes]:
        """Sizes that between them get every tiling."""
        skip_short = int(bool(self.work.q_spans.skipped))
        if self.is_encoder and self.interleaved and not self.packed:  # one sequence, short or long, alone or crowded
            found = [_Sizes(1, rows, rows) for rows in (64, 128, 65_536)] + [_Sizes(1, 64, 64, 1024)] * (not one_head)
        elif self.is_encoder:
            found = [_Sizes(batch, rows, rows) for batch, rows in product((2, 1024), (64, 128))]
        elif self.kernel.role == "decode":  # tiles of 8 to 128 rows, with few splits or many
            is_long = self.kernel.args.teams.long_line and (self.table or not self.packed)
            keys, batches = (2**29, (1024,)) if is_long else (4096, (2, 1024))
            tiles = (2, 1), (16, 1), (16, 2), (16, 4), (16, 8)
            choices = product(batches, tiles, (None, 32))
            found = [_Sizes(batch, queries, keys, group, splits) for batch, (queries, group), splits in choices]
        else:
            found = [_Sizes(2, rows, keys) for rows, keys in ((256, 256), (64, 2048), (2048, 2048))]
            found += [_Sizes(2, 2048, 2048, 8)] * bool(self.table)  # many tiles read each key
            if self.packed and self.table:  # unless `splits` is 1, the decode kernel takes the short sequences
                return [each._replace(splits=1, skip_short=skip_short) for each in found] + found * skip_short
        return [each._replace(skip_short=skip_short) for each in found]

    def _tensors(
        self, inputs: _Inputs, sizes: _Sizes, rows: tuple[int, ...], heads: int, kv_heads: int
    ) -> tuple[str, dict[str, Any]]:
        """The public function, and the arguments that are its own."""
        q, k, v, compute = inputs
        seqs, v_factor = self._sequences(self.work.q_spans, sizes.batch, sizes.queries), 0.5 if self.divides else 1.0
        if self.is_encoder:
            shape = (3, heads, self.dim // _PANEL, *rows, _PANEL) if self.interleaved else (*rows, 3, heads, self.dim)
            by_token = (*rows, 1) if self.interleaved else (*rows, 1, 1, 1)
            qkv = _operand(v, laid_out(v.dtype, shape, v.aligned), by_token, v_factor)
            return "packed_attention", {"qkv": qkv, "seqs": seqs, "layout": "interleaved" if self.interleaved else None}
        found = {
            "q": _operand(q, laid_out(q.dtype, (*rows, heads, self.dim), q.aligned), (*rows, 1, 1)),
            "q_seqs": seqs,
        }
        if self.table:
            return "paged_attention", found | {
                "cache": self._cache(k, v, kv_heads, v_factor, sizes.page_size),
                "page_table": tensor(dtype_of(self.table.pointer), sizes.batch, sizes.keys // sizes.page_size),
                "lengths": tensor(dtype_of(self.work.k_spans.lengths.pointer), sizes.batch),
            }
        shares_keys = compute is not None and not self.terms.k_scale.by_page
        keys = (sizes.batch * sizes.keys,) if self.packed else (1 if shares_keys else sizes.batch, sizes.keys)
        values = laid_out(v.dtype, (*keys, kv_heads, self.v_dim), v.aligned)
        if self.kernel.has("column_major_v"):
            *outer, row, column = matrix(v.dtype, (*keys[:-1], kv_heads, keys[-1], self.v_dim), True, True).strides
            values = TensorSpec(v.dtype, values.shape, (*outer[:-1], row, outer[-1], column))
        return "attention", found | {
            "k": _operand(k, laid_out(k.dtype, (*keys, kv_heads, self.dim), k.aligned), (*keys, 1, 1)),
            "v": _operand(v, values, (*keys, 1, 1), v_factor),
            "k_seqs": self._sequences(self.work.k_spans, sizes.batch, None),
        }

    def _sequences(self, spans: Any, batch: int, max_length: int | None) -> Operand | None:
        starts = spans.starts and tensor(dtype_of(spans.starts.pointer), batch + self.packed)
        lengths = spans.lengths and tensor(dtype_of(spans.lengths.pointer), batch)
        return (
            operand("Sequences", starts=starts, lengths=lengths, max_length=max_length) if starts or lengths else None
        )

    def _cache(self, k: _Stored, v: _Stored, heads: int, v_factor: float, page_size: int) -> Operand:
        fields: dict[str, Any] = {}
        for name, stored, dim, factor in (("k", k, self.dim, 1.0), ("v", v, self.v_dim, v_factor)):
            fields |= pages(name, stored.dtype, stored.aligned, stored.page_layout, heads, dim, page_size)
            if stored.dtype.itemsize == 1:
                fields[f"{name}_scale"] = _scale(stored.scale, (heads, _PAGES * page_size), (heads, dim), factor)
                fields["scale_layout"] = "hs" if stored.scale and stored.scale.by_token else "head"
        return operand("PagedCache", **fields)

    def _options(self, sizes: _Sizes, heads: int, rows: int, record: Any) -> dict[str, Any]:
        kernel, terms, window = self.kernel, self.terms, self.work.window
        bias, variant, dropout, causal = terms.bias, terms.variant, terms.dropout, kernel.has("causal")
        options: dict[str, Any] = {
            "causal": causal,
            "alibi": tensor(dtype_of(terms.slopes.pointer), heads) if terms.slopes else None,
            "sinks": tensor(dtype_of(terms.sinks.pointer), heads) if terms.sinks else None,
            "skip_short": sizes.skip_short,
            "splits": sizes.splits,
            "backend": kernel.backend,
        }
        if window.left or (window.right and not causal):
            options["window"] = (64 if window.left else -1, 64 if window.right else -1)
        # Only a scale or a cap outside the usual range keeps bounded scores from being scaled inside the exponent.
        is_odd = not (terms.scaling.last or variant.score or (bias and not bias.is_mask))
        options["softcap"] = terms.scaling.tanh and (1e13 if is_odd else 30.0)
        options["scale"] = -1.0 if is_odd and not terms.scaling.tanh else None
        if bias:
            dtype = torch.bool if bias.is_mask else dtype_of(bias.tensor.pointer)
            options["bias"] = _by_score(bias, dtype, 1 if bias.one_row else rows, sizes.keys)
        if any(variant[1:]):
            hooks = {name: getattr(variant, name) for name in ("query", "score", "mask")}
            options["variant"] = operand("Variant", **hooks, tensors=tuple(map(_scalar, variant.tensors)))
        if dropout:
            batch = () if self.packed or self.interleaved else (sizes.batch,)
            drawn = record and _by_score(record, torch.uint8, *batch, heads, rows, sizes.keys)
            seeds = {"seed": _scalar(dropout.seed), "offset": _scalar(dropout.offset)}
            options["dropout"] = operand("Dropout", p=0.1, **seeds, record=drawn)
        if kernel.has("int8_probs") or terms.factors.lift:
            options["probs_scale"] = 1 / 127
        return options


def _scale(scale: Any, by_token: tuple[int, ...], by_channel: tuple[int, ...], factor: float) -> TensorSpec | float:
    if not scale:
        return factor
    return tensor(
        dtype_of(scale.tensor.pointer), *(by_token if scale.by_token else by_channel * bool(scale.by_channel))
    )


def _operand(stored: _Stored, data: TensorSpec, by_token: tuple[int, ...], factor: float = 1.0) -> TensorSpec | Operand:
    if stored.dtype.itemsize > 1:
        return data
    return operand("Quantized", data=data, scale=_scale(stored.scale, by_token, data.shape[-1:], factor))


def pages(
    name: str, dtype: torch.dtype, aligned: bool, layout: str, heads: int, dim: int, page_size: int = _PAGE_SIZE
) -> dict[str, Any]:
    """Describe a `PagedCache`'s fields for its K or its V."""
    width = VECTOR_BYTES // dtype.itemsize
    page = {"phsd": (page_size, dim), "phds": (dim, page_size), "phdsx": (dim // width, page_size, width)}[layout]
    return {name: laid_out(dtype, (_PAGES, heads, *page), aligned), f"{name}_layout": layout}


def guess_merge(kernel: OldKernel, helpers: Helpers) -> Guess:
    args, columns = kernel.args, size(kernel.config.columns)
    dtype, aligned = dtype_of(args.outs[-1].pointer), is_aligned(args.dim)
    # Past 16 parts, a launch's first part is the fp32 result of the launch before it.
    parts = len(args.outs) + 15 * (dtype_of(args.outs[0].pointer) != dtype)
    first = Result(dtype_of(args.out.pointer), True, args.quantizer)

    def follows(config: Any, second: Any) -> bool:
        holds_head = not config.block or max(1 << (size(config.block) - 1).bit_length(), 32) == columns
        return holds_head and not second.written and not second.out.interleave

    calls = []
    for result in results(first, kernel, helpers, follows, [min(columns, 512) - 1]):
        second = result.second_pass
        # A second pass that is not vectorized needs rows of an odd width.
        dim = (second and second.config.block) or columns - bool(second and not is_aligned(second.args.source.pointer))
        result = result._replace(group=dim) if result.is_dynamic and second is None else result
        heads = _count_heads(result, dim)
        rows = 2, VECTOR_BYTES, heads * dim
        call = public_call(
            "merge_attention",
            outs=(laid_out(dtype, (*rows[:2], heads, dim), aligned),) * parts,
            lses=(tensor(torch.float32, rows[0], heads, rows[1]),) * parts,
            sinks=tensor(dtype_of(args.sinks.pointer), heads) if args.sinks else None,
            quant=result.quant(heads * dim),
            out=result.out(rows if result.quantizer else (*rows[:2], heads, dim), rows),
        )
        calls.append(call)
    return Guess(kernel, calls)
