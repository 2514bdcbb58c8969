"""The three attention functions, which share their options."""

from typing import Any, Literal, TypedDict, overload

import torch
from typing_extensions import Unpack

from octile.operands import checks
from octile.operands.blocks import Blocks
from octile.operands.dropout import Dropout
from octile.operands.quant import Quant
from octile.operands.quantized import Quantized
from octile.operands.sequences import Sequences
from octile.operands.variant import Variant
from octile.ops.attention import gradients
from octile.ops.attention.call import DenseCall, LatentCall, PackedCall, PagedCall
from octile.ops.attention.plan import prepare
from octile.ops.core.gradients import no_formula
from octile.ops.core.operation import Operation
from octile.ops.core.plan_cache import planned
from octile.ops.core.quant import produce
from octile.ops.latent_cache import LatentCache
from octile.ops.paged_cache import PagedCache
from octile.runtime.offline import current_dry_run
from octile.runtime.plans.slots import NotPlannableError, drafting

_Tensor = torch.Tensor
_Operand = torch.Tensor | Quantized
_Cache = PagedCache | LatentCache
_DENSE = Operation("attention", DenseCall, prepare, results=3, formula=gradients.DENSE)
_PACKED = Operation("packed_attention", PackedCall, prepare, results=3, formula=gradients.PACKED)
_PAGED = Operation("paged_attention", PagedCall, prepare, results=3)
_LATENT = Operation("latent_attention", LatentCall, prepare, results=3, formula=no_formula("paged_attention"))


class _Options(TypedDict, total=False):
    """For type checkers and editors. `quant` and `return_lse` decide the result's type, so the overloads have them."""

    layout: str
    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    align: str
    bias: _Tensor | None
    alibi: _Tensor | None
    softcap: float | None
    sinks: _Tensor | None
    tree: _Tensor | None
    variant: Variant | None
    dropout: Dropout | None
    skip_short: int
    splits: int | None
    compute: torch.dtype | None
    hadamard: bool
    probs_scale: float | None
    out: _Operand | None
    out_dtype: torch.dtype | None
    lse_out: _Tensor | None
    backend: str | None


class _PagedOptions(_Options, total=False):
    q_seqs: Sequences | None
    indices: _Tensor | None


class _PackedOptions(_Options, total=False):
    deterministic: bool


class _DenseOptions(_PackedOptions, total=False):
    q_seqs: Sequences | None
    k_seqs: Sequences | None
    blocks: Blocks | None


@overload
def attention(
    q: _Operand,
    k: _Operand,
    v: _Operand,
    *,
    quant: None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[_DenseOptions],
) -> _Tensor: ...
@overload
def attention(
    q: _Operand,
    k: _Operand,
    v: _Operand,
    *,
    quant: None = None,
    return_lse: Literal[True],
    **options: Unpack[_DenseOptions],
) -> tuple[_Tensor, _Tensor]: ...
@overload
def attention(
    q: _Operand,
    k: _Operand,
    v: _Operand,
    *,
    quant: Quant,
    return_lse: Literal[False] = False,
    **options: Unpack[_DenseOptions],
) -> Quantized: ...
@overload
def attention(
    q: _Operand, k: _Operand, v: _Operand, *, quant: Quant, return_lse: Literal[True], **options: Unpack[_DenseOptions]
) -> tuple[Quantized, _Tensor]: ...
@overload
def attention(
    q: _Operand,
    k: _Operand,
    v: _Operand,
    *,
    quant: Quant | None = None,
    return_lse: bool = False,
    **options: Unpack[_DenseOptions],
) -> Any: ...
@planned
@_DENSE.public(positional=3)
def attention(q: _Operand, k: _Operand, v: _Operand, **options: Any) -> Any:
    """softmax(scale · q·kᵀ) · v, without storing the scores.

    All three operands may be `Quantized`, or q and k alone, or k and v alone. A scale is per tensor, batch entry, head
    or token, and v's may instead be per channel.

    Args:
        q: `[B, Sq, H, D]`, `[B, H, Sq, D]` under `layout="bhsd"`, or packed `[tokens, H, D]`.
        k: Like q. It may have fewer heads and fewer batch entries, if they divide q's.
        v: Like k, with a last axis of its own.
        layout: The axis order of 4-D tensors, the output included.
        q_seqs: Where each sequence's queries lie. Packed tensors need it.
        k_seqs: The same for keys and values. For packed tensors it defaults to `q_seqs`.
        blocks: The only blocks of keys that each block of queries sees. No other is read.
        scale: `D ** -0.5` by default.
        causal: A query sees no key past its diagonal.
        window: `(left, right)`: how many keys a query sees on either side of its diagonal. `None` or a negative
            bound is unlimited.
        align: Whether the diagonal ends at the last key (`"bottom_right"`) or starts at the first (`"top_left"`).
        bias: Floats to add to the scores, or bools that are true where a key is visible. It broadcasts to
            `[B, H, Sq, Sk]`, or packed to `[H, tokens, max Sk]`.
        alibi: Slopes `[H]` or `[B, H]`. A score loses its slope times the key's distance from the diagonal.
        softcap: Scores become `softcap · tanh(s / softcap)`, before the bias. `None` or 0 is off.
        sinks: `[H]`: a logit for each head, which takes its share of the softmax but has no value.
        tree: Bools, `[Sq, Sq]`, `[B, Sq, Sq]`, or packed `[tokens, n]` with n at least the longest query. A sequence's
            last Sq keys are its drafts. Query i sees every earlier key, and draft j where `tree[i, j]`.
        variant: The caller's own query, score and mask functions.
        dropout: Drops weights at random.
        skip_short: The rows of a sequence with at most this many queries count as rows of no sequence.
        splits: About how many programs share the keys of each sequence and KV head; `None` chooses. With 1, a
            sequence's result does not depend on the rest of the batch.
        compute: `torch.int8` or `torch.float8_e4m3fn`: quantizes 16-bit q and k on the fly, for a faster product.
        hadamard: With `compute`, spreads q's and k's outliers by a Walsh-Hadamard transform before they are quantized.
        probs_scale: Rounds the probabilities to v's 8-bit dtype, in units of this. All three operands are Quantized.
        quant: Quantizes each token's H × Dv values as one row. The output, and `out`, are then a `Quantized`
            `[B, Sq, H * Dv]` in either layout, or `[tokens, H * Dv]`.
        out: Receives the output, and sets its dtype. Rows of no sequence are left alone; without `out` they are 0.
        out_dtype: The output's dtype; by default q's, or bf16 for a Quantized q. fp8 is a saturating cast.
        return_lse: Also return each row's log-sum-exp: fp32, `[B, H, Sq]` or `[H, tokens]`.
        lse_out: Receives the log-sum-exp.
        backend: `"hopper"`, `"portable"` or `"reference"`; by default the fastest that can run.
        deterministic: The gradients have the same bits every time, as under `torch.use_deterministic_algorithms`.

    Returns:
        The output, or `(output, lse)`. A row that sees no key gives 0 and −inf, or its sink's logit. Both are
        differentiable in float q, k, v, `bias` and `sinks`.

    >>> q, k, v = torch.randn(3, 2, 100, 8, 64)
    >>> attention(q, k, v, causal=True).shape
    torch.Size([2, 100, 8, 64])
    """
    if options.get("k_seqs") is None and isinstance(q, (torch.Tensor, Quantized)) and q.ndim == 3:
        options["k_seqs"] = options.get("q_seqs")
    return _attend(_DENSE, q, {"q": q, "k": k, "v": v, **options})


@overload
def packed_attention(
    qkv: _Operand,
    seqs: Sequences | None = None,
    *,
    quant: None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[_PackedOptions],
) -> _Tensor: ...
@overload
def packed_attention(
    qkv: _Operand,
    seqs: Sequences | None = None,
    *,
    quant: None = None,
    return_lse: Literal[True],
    **options: Unpack[_PackedOptions],
) -> tuple[_Tensor, _Tensor]: ...
@overload
def packed_attention(
    qkv: _Operand,
    seqs: Sequences | None = None,
    *,
    quant: Quant,
    return_lse: Literal[False] = False,
    **options: Unpack[_PackedOptions],
) -> Quantized: ...
@overload
def packed_attention(
    qkv: _Operand,
    seqs: Sequences | None = None,
    *,
    quant: Quant,
    return_lse: Literal[True],
    **options: Unpack[_PackedOptions],
) -> tuple[Quantized, _Tensor]: ...
@overload
def packed_attention(
    qkv: _Operand,
    seqs: Sequences | None = None,
    *,
    quant: Quant | None = None,
    return_lse: bool = False,
    **options: Unpack[_PackedOptions],
) -> Any: ...
@planned
@_PACKED.public(positional=2)
def packed_attention(qkv: _Operand, seqs: Sequences | None = None, **options: Any) -> Any:
    """Self-attention on one fused tensor, read in place by a kernel that is built for many short sequences.

    Args:
        qkv: Floats, or a `Quantized` whose scale is per tensor, part (Q, K or V), head or token.
        seqs: Where each sequence lies. Without it, all T tokens are one sequence, as is each batch entry.
        layout: `"t3hd"` is `[T, 3, H, D]` or `[B, S, 3, H, D]`, `"th3d"` is `[T, H, 3, D]`, and `"interleaved"` is
            `[3, H, D / 32, T, 32]`.
        **options: Those of `attention`, other than `q_seqs`, `k_seqs` and `blocks`.

    Returns:
        `[T, H, D]` or `[B, S, H, D]`, whose last two axes `quant` joins. Interleaved, `[H, D / 32, T, 32]` with or
        without `quant`; a dynamic scale is then `[T, 1]`. With `return_lse`, also the LSE: `[H, T]` or `[B, H, S]`.

    >>> qkv = torch.randn(30, 3, 12, 64)
    >>> packed_attention(qkv, Sequences(starts=torch.tensor([0, 9, 30]))).shape
    torch.Size([30, 12, 64])
    """
    return _attend(_PACKED, qkv, {"qkv": qkv, "seqs": seqs, **options})


@overload
def paged_attention(
    q: _Operand,
    cache: _Cache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[_PagedOptions],
) -> _Tensor: ...
@overload
def paged_attention(
    q: _Operand,
    cache: _Cache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: None = None,
    return_lse: Literal[True],
    **options: Unpack[_PagedOptions],
) -> tuple[_Tensor, _Tensor]: ...
@overload
def paged_attention(
    q: _Operand,
    cache: _Cache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: Quant,
    return_lse: Literal[False] = False,
    **options: Unpack[_PagedOptions],
) -> Quantized: ...
@overload
def paged_attention(
    q: _Operand,
    cache: _Cache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: Quant,
    return_lse: Literal[True],
    **options: Unpack[_PagedOptions],
) -> tuple[Quantized, _Tensor]: ...
@overload
def paged_attention(
    q: _Operand,
    cache: _Cache,
    page_table: _Tensor,
    lengths: _Tensor,
    *,
    quant: Quant | None = None,
    return_lse: bool = False,
    **options: Unpack[_PagedOptions],
) -> Any: ...
@planned
@_PAGED.public(positional=4)
def paged_attention(q: _Operand, cache: _Cache, page_table: _Tensor, lengths: _Tensor, **options: Any) -> Any:
    """Attention over a paged cache, for decode, chunked prefill, or a batch that mixes them.

    Key t of sequence b is at offset `t % page_size` of page `page_table[b, t // page_size]`.

    Args:
        q: `[B, Sq, H, D]`, `[B, H, Sq, D]` under `layout="bhsd"`, or packed `[tokens, H, D]`. Over a cache of floats
            it has the cache's dtype. Over one of 8 bits it is any float, or a `Quantized` of `cache.k`'s dtype.
        cache: A `PagedCache` whose heads divide q's, or a `LatentCache`. Over the latter, or with `hadamard`, q holds
            floats.
        page_table: `[B, width]`, int32 or int64. Entries past a sequence's length, and those wholly before the window
            of its first query, may hold anything.
        lengths: `[B]`, int32 or int64: each sequence's keys, the newest included.
        layout: The axis order of a 4-D q, and of the output.
        q_seqs: Where each sequence's queries lie. A packed q needs it.
        indices: `[B, Sq, n]` or packed `[tokens, n]`, int32 or int64: the positions t of the only keys that each query
            sees, each at most once. A negative one, or one past the sequence's keys, names none. It needs a
            `LatentCache`.
        **options: Those of `attention`, other than `k_seqs`, `blocks`, `compute`, `hadamard` and `deterministic`. A
            bias's columns are the positions t.

    Returns:
        As `attention` does.

    >>> cache = PagedCache.empty(10, 16, 2, 64, dtype=torch.float32)
    >>> page_table, lengths = torch.tensor([[7, 2], [4, -1]]), torch.tensor([20, 5])
    >>> paged_attention(torch.randn(2, 1, 8, 64), cache, page_table, lengths, causal=True).shape
    torch.Size([2, 1, 8, 64])
    """
    checks.check_type("cache", cache, (PagedCache, LatentCache), "an octile.PagedCache or an octile.LatentCache")
    operation = _LATENT if isinstance(cache, LatentCache) else _PAGED
    return _attend(operation, q, {"q": q, "cache": cache, "page_table": page_table, "lengths": lengths, **options})


def _attend(operation: Operation[Any], q: _Operand, arguments: dict[str, Any]) -> Any:
    return_lse = arguments.pop("return_lse", False)
    if return_lse:
        arguments["return_lse"] = True
    if isinstance(arguments.get("dropout"), Dropout) and isinstance(q, (torch.Tensor, Quantized)):
        arguments["dropout"] = _seeded(arguments["dropout"], q.device)
    if operation.name in ("attention", "packed_attention") and gradients.will_be_needed(arguments):
        arguments = _for_backward(operation, arguments)
    out, lse = produce(operation, arguments)
    return out if not return_lse else (out, lse if arguments.get("lse_out") is None else arguments["lse_out"])


def _for_backward(operation: Operation[Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The backward pass reads the LSE. An operator that writes has none, so a call of its own fills a record."""
    dropout = arguments.get("dropout")
    if isinstance(dropout, Dropout) and dropout.record is not None:
        with torch.no_grad():
            operation(arguments)
        arguments = {**arguments, "dropout": Dropout(dropout.p, dropout.seed, dropout.offset)}
    return {**arguments, "return_lse": True}


def _seeded(dropout: Dropout, device: torch.device) -> Dropout | None:
    """A missing seed is drawn here, so that the operator is a pure function. Its ints are int64."""
    if dropout.p == 0 and dropout.record is None:
        return None
    seed = _drawn_seed(device) if dropout.seed is None else dropout.seed
    seed, offset = [x - 2**64 if isinstance(x, int) and x > checks.INT64_MAX else x for x in (seed, dropout.offset)]
    return Dropout(dropout.p, seed, offset, dropout.record)


def _drawn_seed(device: torch.device) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        if drafting.get() is not None:
            raise NotPlannableError("each call draws one seed, however many plans it tries")
        if current_dry_run() is not None:  # which must leave the generator as it is
            return torch.empty((), dtype=torch.int64, device=device)
    return torch.randint(checks.INT64_MAX, (), device=device)
