"""A frozen description of version 1's kernel specs, and the parts of a call that every operation reads from them."""

import math
from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from octile.runtime.calls import DTYPES, Hook, Operand, PublicCall, TensorSpec, operand, tensor
from octile.runtime.files import typed

VECTOR_BYTES = 16
_MOST_LEVELS = 32
_PREFIX = "octile.kernels."

# The fields of each struct that is read. Any other becomes a plain tuple.
_STRUCTS = {
    "hopper.attention.encoder:Sources": "q k v",
    "hopper.attention.epilogue:Outputs": "out quantizer lse",
    "hopper.attention.loader:KeysAndValues": "k v paging window loader",
    "hopper.attention.paged:Cache": "k v k_scale v_scale table k_widths v_widths loader",
    "hopper.clipped:Clipped": "chunks batch_bytes row_bytes column_major",
    "hopper.decode.stream:Operands": "q k v table",
    "hopper.gather:Rows": "tensor dim whole_vectors in_runs",
    "hopper.gemm.epilogue:Outputs": "out terms quant split",
    "hopper.gemm.quant:Quantization": "quantizer size meeting",
    "hopper.gemm.shared:Operands": "left right scales",
    "hopper.gemm.tiled:Tiled": "descriptor rows column_major interleave",
    "parts.attention.bias:ByScore": "tensor columns vector one_row packed is_mask",
    "parts.attention.by_head:ByHead": "pointer sequence head factor",
    "parts.attention.dropout:Dropout": "seed offset threshold kept from_key_0",
    "parts.attention.encoder:Deal": "parts by_parts by_heads fills_padding",
    "parts.attention.lookup:PageTable": "pointer sequence entry pages page_size by_page_size",
    "parts.attention.mask:Window": "left right bottom_right",
    "parts.attention.scales:Scale": "tensor table by_token by_channel by_page",
    "parts.attention.scaling:Scaling": "first cap last tanh",
    "parts.attention.sequences:Indices": "pointer stride",
    "parts.attention.sequences:Spans": "starts lengths skipped rows longest",
    "parts.attention.terms:Factors": "lift divisor scaled_rows folded folded_page",
    "parts.attention.terms:Terms": "q_scale k_scale v_scale scaling bias slopes variant lost sinks dropout factors",
    "parts.attention.tiles:Work": "packed across q_spans k_spans window sequences heads group batches section items",
    "parts.attention.variant:Variant": "tensors query score mask",
    "parts.decode.shares:Teams": "teams head_tiles head_bits token_bits long_line one_head",
    "parts.gemm.epilogue:Edge": "scale bias",
    "parts.gemm.epilogue:Scalar": "host device",
    "parts.gemm.epilogue:Terms": "bare alpha rows columns c beta activation",
    "parts.gemm.matrix:Matrix": "pointer outer row column rows columns interleave",
    "parts.gemm.scales:RowValues": "pointer batch row k last_row block_rows block_k",
    "parts.gemm.scales:StepScales": "left right",
    "parts.quant:Quantizer": "scale batch row column smooth smooth_stride smoothed static truncate largest smallest",
    "parts.strided:Strided": "pointer batch head row column panel panel_width",
    "portable.attention.output:Results": "out quantizer lse",
    "portable.attention.tile:Operands": "q k v table int8_unit weights",
    "portable.cache.heads:Indices": "pointer stride",
    "portable.cache.heads:Tables": "cos sin last positions positioned pairs interleaved",
    "portable.cache.kernel:Move": "x out heads programs quantizer dim scaling",
    "portable.cache.kernel:Slots": "indices capacity page_size",
    "portable.rows.kernel:Operands": "x residual sum weight bias keep out board eps quantizer centered hook spread",
    "portable.rows.tiles:Grid": "rows width group row_blocks sections items",
    "portable.second_pass:Written": "spans sequences packed",
}
_ATTENTION_CONFIG = "block_m block_n dim v_dim"
_GEMM_CONFIG = "block_m block_n block_k warps stages swizzle swapped"
# Each kernel's function: its role, the first fields of its config, and its parameters.
_FUNCTIONS = {
    "hopper.attention.kernel:attention_kernel": ("prefill", _ATTENTION_CONFIG, "q operands results work terms counter"),
    "hopper.attention.encoder:encoder_kernel": ("encoder", _ATTENTION_CONFIG, "operands results work terms deal unit"),
    "hopper.decode.kernel:decode_kernel": ("decode", "block_m block_n stages dim", "operands work teams parts terms"),
    "hopper.attention.transposed:transpose_kernel": ("transpose", "dim", "v pages work paging"),
    "hopper.gemm.kernel:gemm_kernel": ("gemm", _GEMM_CONFIG, "operands outputs grid"),
    "parts.attention.widen:widen_kernel": ("dequantize", "rows dim", "codes scale out heads length"),
    "portable.attention.kernel:attention_kernel": ("prefill", _ATTENTION_CONFIG, "operands results work terms"),
    "portable.attention.kernel:encoder_kernel": ("encoder", _ATTENTION_CONFIG, "operands results work terms deal"),
    "portable.decode.kernel:decode_kernel": ("decode", _ATTENTION_CONFIG, "operands work teams parts terms"),
    "portable.decode.join:join_kernel": ("combine", "rows depth sharings v_dim", "results work parts terms n bits"),
    "portable.attention.padding:padding_kernel": ("padding", "packed", "out quantizer lse spans n heads dim groups"),
    "portable.attention.record:record_kernel": ("record", "", "record dropout work"),
    "portable.attention.compute:means_kernel": ("compute", "rows dim", "x means work"),
    "portable.attention.compute:pages_kernel": ("compute", "rows dim", "x out quantizer work paging means"),
    "portable.attention.compute:tokens_kernel": ("compute", "rows dim", "x out quantizer h n work means lost scale"),
    "portable.attention.merge:merge_kernel": ("merge", "rows columns", "outs lses sinks out quantizer lse h n dim"),
    "portable.cache.kernel:cache_kernel": ("cache", "rows rotates has_q writes", "q k v slots tables tokens"),
    "portable.gemm.kernel:gemm_kernel": ("gemm", _GEMM_CONFIG, "left right out quantizer scales terms split grid"),
    "portable.rows.kernel:rows_kernel": ("rows", "rows groups columns chunks bands", "operands grid"),
    **{
        f"portable.second_pass:{name}_kernel": (
            "second pass",
            "rows columns block run largest wide",
            "source scales out quantizer written",
        )
        for name in ("rescale_rows", "quantize_groups")
    },
}
_classes: dict[str, Any] = {}


class Aligned(NamedTuple):
    multiple: int
    kind: Any


class OldKernel(NamedTuple):
    """A compile-time constant is its value. A run-time argument is its dtype or the name of its type, so it is true."""

    name: str
    arch: str
    role: str
    on_hopper: bool
    config: Any
    args: Any

    @property
    def backend(self) -> str | None:
        """The back end that its call must name. The portable one is the default everywhere but on sm_90."""
        return "portable" if self.arch == "sm_90" and not self.on_hopper else None

    def has(self, feature: str) -> bool:
        return f"_{feature}_" in f"{self.name}_"


class Guess(NamedTuple):
    """The calls that may have launched one kernel."""

    kernel: OldKernel
    calls: Sequence[PublicCall]  # they cover its tilings; those that the API refuses were never made
    # These two are only for the kernel's own architecture.
    forced: Sequence[PublicCall] = ()  # each names a tile
    searches: Sequence[Iterable[PublicCall]] = ()  # of each, only the first call that gets this kernel's name counts


def parse_kernel(record: Any) -> OldKernel:
    name, arch, spec = typed(record, "name", str), typed(record, "arch", str), typed(record, "recipe", dict)
    try:
        function = spec["kernel"].removeprefix(_PREFIX)
        role, fields, parameters = _FUNCTIONS[function]
        config = _parse(spec["config"]["named"], 0)[: len(fields.split())]
        args = _struct(parameters, _parse(spec["arguments"], 0))
        return OldKernel(name, arch, role, function.startswith("hopper"), _struct(fields, config), args)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"the spec of {name!r:.200} is not one of version 1: {error!r:.200}") from error


def _struct(fields: str, items: Iterable[Any]) -> Any:
    if fields not in _classes:
        _classes[fields] = namedtuple("Struct", fields)
    return _classes[fields]._make(items)


def _parse(encoded: Any, level: int) -> Any:
    if level > _MOST_LEVELS:
        raise ValueError(f"it is nested more than {_MOST_LEVELS} levels deep")
    match encoded:
        case None | int():
            return encoded
        case str():
            return DTYPES[encoded.removeprefix("torch.")] if encoded.startswith("torch.") else encoded
        case ["octile.runtime.arguments:Aligned", int(multiple), kind]:
            return Aligned(multiple, _parse(kind, level + 1))
        case [str(kind), *items]:
            fields, parsed = _STRUCTS.get(kind.removeprefix(_PREFIX)), tuple(_parse(x, level + 1) for x in items)
            return parsed if fields is None else _struct(fields, parsed)
        case {"const": value} | {"box": [value, *_]}:
            return _parse(value, level + 1)
        case {"float": str(text)} | {"str": str(text)}:
            return text
        case {"hook": [str(name), str(digest)]}:
            return Hook(name, digest)
    raise ValueError(f"{encoded!r:.60} stands for nothing")


class Helpers:
    """A file's kernels by role. A helper kernel holds facts about a call that the call's main kernel lacks."""

    def __init__(self, kernels: Iterable[OldKernel]) -> None:
        self._by_role: defaultdict[tuple[str, str], list[OldKernel]] = defaultdict(list)
        self.matched: set[OldKernel] = set()
        for kernel in kernels:
            self._by_role[kernel.arch, kernel.role].append(kernel)

    def of(self, main: OldKernel, role: str, fits: Callable[[Any, Any], Any]) -> list[OldKernel]:
        """Those that could have run with `main`. `fits` takes a helper's config and its arguments."""
        found = [each for each in self._by_role[main.arch, role] if fits(each.config, each.args)]
        self.matched.update(found)
        return found


def size(value: Any, most: int = 2**30) -> int:
    """Check a number from the file before it is used in arithmetic."""
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{value!r:.40} is no size")
    return value


def dtype_of(pointer: Any) -> torch.dtype:
    if not isinstance(dtype := pointer.kind if isinstance(pointer, Aligned) else pointer, torch.dtype):
        raise ValueError(f"{pointer!r:.40} is no pointer")
    return dtype


def is_aligned(pointer: Any) -> bool:
    return isinstance(pointer, Aligned)


def laid_out(dtype: torch.dtype, shape: Sequence[int], aligned: bool, contiguous: bool = True) -> TensorSpec:
    """Describe a tensor whose rows start on 16-byte boundaries, or else one element past them."""
    vector, step = VECTOR_BYTES // dtype.itemsize, 1 if contiguous else 2
    strides = tensor(dtype, *shape[:-1], math.ceil(shape[-1] * step / vector) * vector).strides
    return TensorSpec(dtype, tuple(shape), (*strides[:-1], step), 0 if aligned else dtype.itemsize)


def matrix(dtype: torch.dtype, shape: Sequence[int], aligned: bool, column_major: bool) -> TensorSpec:
    if not column_major:
        return laid_out(dtype, shape, aligned)
    return laid_out(dtype, (*shape[:-2], shape[-1], shape[-2]), aligned).mT


def activation_of(function: Any) -> Any:
    return function.rpartition(":")[2] if isinstance(function, str) else function


def group_in(name: str) -> int | None:
    """The group that a kernel's name gives its quantizing epilogue."""
    digits = name.partition("_quant_group")[2].partition("_")[0]
    return size(int(digits)) if digits else None


class Result(NamedTuple):
    """How a call's output was stored."""

    dtype: torch.dtype
    aligned: bool
    quantizer: Any = None
    group: int | None = None
    column_major: bool = False
    second_pass: OldKernel | None = None

    @property
    def is_dynamic(self) -> bool:
        return bool(self.quantizer) and not self.quantizer.static

    @property
    def is_by_row(self) -> bool:
        return self.is_dynamic and self.group is None

    def quant(self, columns: int) -> Operand | None:
        if not (quantizer := self.quantizer):
            return None
        fields: dict[str, Any] = {"rounding": "truncate" if quantizer.truncate else "nearest"}
        if quantizer.smoothed:
            smooth = quantizer.smooth
            fields["smooth"] = laid_out(dtype_of(smooth), (columns,), is_aligned(smooth), quantizer.smooth_stride == 1)
        if quantizer.static:
            return operand("Quant", dtype=self.dtype, scale=tensor(dtype_of(quantizer.scale)), **fields)
        return operand("Quant", dtype=self.dtype, group=self.group, scale_dtype=dtype_of(quantizer.scale), **fields)

    def out(self, shape: Sequence[int], rows: Sequence[int]) -> TensorSpec | Operand:
        """Describe a caller's `out`. `rows` is the shape `[..., columns]` in which it is quantized."""
        data = matrix(self.dtype, shape, self.aligned, self.column_major)
        if not self.quantizer:
            return data
        scales = (*rows[:-1], math.ceil(rows[-1] / (self.group or rows[-1]))) if self.is_dynamic else ()
        block = self.group and (1, self.group)
        return operand("Quantized", data=data, scale=tensor(dtype_of(self.quantizer.scale), *scales), block=block)

    def suits_width(self, width: int) -> bool:
        """Whether rows of this width get the recorded second pass."""
        if self.second_pass is None:
            return True
        config, args = self.second_pass.config, self.second_pass.args
        columns = min(max(1 << (width - 1).bit_length(), 512), 8192)
        if config.block and (columns, width > columns) != (config.columns, config.wide):
            return False
        in_vectors = width * dtype_of(args.source.pointer).itemsize % VECTOR_BYTES == 0
        lines_fit = in_vectors == is_aligned(args.source.pointer) and not (self.aligned and width % VECTOR_BYTES)
        return width > (self.group or 0) and (self.column_major or lines_fit)


def results(
    first: Result, main: OldKernel, helpers: Helpers, fits: Callable[[Any, Any], Any], narrow: Sequence[int]
) -> Iterator[Result]:
    """Yield what the main kernel stores or, if that is only a carrier, what each second pass makes of it.

    A second pass does not say which group it quantizes. `narrow` are groups under 512 that would need one.
    """
    if not first.quantizer or first.dtype.itemsize == 1:
        yield first
        return
    smoothing = {name: getattr(first.quantizer, name) for name in ("smooth", "smooth_stride", "smoothed")}
    for second in helpers.of(
        main, "second pass", lambda c, x: dtype_of(x.source.pointer) == first.dtype and fits(c, x)
    ):
        out, quantizer = second.args.out, second.args.quantizer._replace(**smoothing)
        by_columns = out.row == 1 or first.column_major
        for group in (None,) if second.config.block else narrow if second.config.columns < 512 else (520,):
            yield Result(dtype_of(out.pointer), is_aligned(out.pointer), quantizer, group, by_columns, second)
