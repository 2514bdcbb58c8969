"""Checked calls, in the one axis order that every back end reads."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from octile.kernels.attention.score_options import ScoreOptions
from octile.kernels.common.arguments import Quantizing
from octile.kernels.common.types import Function
from octile.operands.latent_tensors import LatentTensors
from octile.operands.sequences import Sequences

MEAN_KEYS = 256  # the most keys that `compute` samples for their mean
KEY_PAGE = 128  # keys that share a scale under `compute`
PANEL_WIDTH = 32
_SHIFT_INVARIANT = "bias", "mask", "alibi", "sinks", "tree"


class Hook(NamedTuple):
    kernel: Function  # a `@triton.jit` function
    twin: Callable[..., torch.Tensor] | None  # the same in PyTorch, which only the reference needs


class Hooks(NamedTuple):
    """A checked `Variant`."""

    query: Hook | None = None
    score: Hook | None = None
    mask: Hook | None = None
    tensors: tuple[torch.Tensor | int, ...] = ()  # tensors are contiguous


class Dropping(NamedTuple):
    """A checked `Dropout`. The seed and the offset are int64 values, or one-element integer tensors."""

    p: float
    seed: int | torch.Tensor
    offset: int | torch.Tensor
    record: torch.Tensor | None  # uint8, indexed like a bias

    @property
    def threshold(self) -> int:
        """The largest random byte that keeps its score."""
        return int(255 * (1 - self.p))


class Scales(NamedTuple):
    """The scales of 8-bit operands.

    A tensor is expanded to its operand's shape, and only v's may change along the last axis. Scales that came as
    numbers are part of the call's `scale`, or of `v_factor`.
    """

    q: torch.Tensor | None = None
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None
    v_factor: float = 1.0


class Panels(NamedTuple):
    """Interleaved tensors, each `[heads, dim / 32, tokens, 32]`. The call's own then give only shapes and dtypes."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor


class Pages(NamedTuple):
    """A paged cache. The call's own k and v then give only dtypes and shapes: `[1, heads, table's keys, dim]`.

    Its `k_seqs` has lengths and no starts, even if q is packed. Static scales are in its `scales`, where k's too may
    change along the last axis.
    """

    table: torch.Tensor  # [sequences, width]
    k: torch.Tensor  # [pages, heads, panels, page size, dim / panels]; only "phdsx" has more than one panel
    v: torch.Tensor
    k_scale: torch.Tensor | None = None  # [pages, heads, page size]
    v_scale: torch.Tensor | None = None


class BlockLists(NamedTuple):
    """A checked `Blocks`, broadcast by strides of 0."""

    indices: torch.Tensor  # [sequences, heads, query blocks, n]
    counts: torch.Tensor | None  # [sequences, heads, query blocks]
    size: int


class AttentionArgs(NamedTuple):
    """Tensors are `[batch, heads, rows, dim]` views with any strides. A packed tensor has one batch entry."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None  # [batch, heads, rows]
    q_seqs: Sequences
    k_seqs: Sequences
    packed: bool
    sequences: int
    scale: float
    left: int | None  # how far a query sees on either side of its diagonal; None is unlimited
    right: int | None
    bottom_right: bool
    quant: Quantizing | None = None  # a row is one token's heads × dim values, and `out` holds the codes
    scores: ScoreOptions = ScoreOptions()
    hooks: Hooks = Hooks()
    dropout: Dropping | None = None
    skip_short: int = 0
    scales: Scales = Scales()
    compute: torch.dtype | None = None
    probs_scale: float | None = None
    encoder: bool = False  # it came through `packed_attention`
    max_length: int | None = None  # a hint
    panels: Panels | None = None
    lost_logits: torch.Tensor | None = None  # [batch, heads, rows, 1]: what taking K's mean out has taken from them
    pages: Pages | None = None
    splits: int | None = None
    hadamard: bool = False  # the cache holds transformed heads or, with no cache, `compute` transforms Q and K
    # The rows of a latent cache. There is then one KV head, and of `pages` only the table and shapes may be read.
    latent: LatentTensors | None = None
    indices: torch.Tensor | None = None  # [batch, rows, n], only with `latent`: the keys that each row of q sees
    blocks: BlockLists | None = None  # never with `pages`

    @property
    def sees_whole_keys(self) -> bool:
        """Whether every sequence's keys are all the rows of a batch entry, from the first."""
        return self.k_seqs.starts is None and self.k_seqs.lengths is None and self.left is None

    def sees_fewer_than(self, keys: int) -> bool:
        """Whether the window lets no query see so many keys."""
        return self.left is not None and self.right is not None and bool(self.left + self.right + 1 < keys)

    @property
    def int8_probs(self) -> bool:
        """Whether the arithmetic is TensorRT's."""
        return self.probs_scale is not None and self.v.dtype == torch.int8

    @property
    def has_padding(self) -> bool:
        """Whether some rows of q may belong to no sequence."""
        return self.q_seqs.starts is not None or self.q_seqs.lengths is not None or self.skip_short > 0

    @property
    def has_indices(self) -> bool:
        """Whether any tensor says where its sequences lie."""
        return any(x is not None for seqs in (self.q_seqs, self.k_seqs) for x in (seqs.starts, seqs.lengths))

    @property
    def pages_keys(self) -> bool:
        """Whether `compute` scales K by pages. Entries that share K share its codes, so must see the same keys."""
        if self.blocks is not None:  # an unlisted key must not reach a listed one's scale, or the mean
            return False
        return self.compute is not None and (self.sees_whole_keys or self.k.shape[0] == self.q.shape[0])

    @property
    def centers_keys(self) -> bool:
        """Whether `compute` takes a mean out of K. That shifts a row's logits, which only a plain softmax ignores."""
        return self.pages_keys and self.scores.only(*_SHIFT_INVARIANT) and self.hooks.score is None

    @property
    def hadamard_cache(self) -> bool:
        """Whether attention itself must transform Q, and its output."""
        return self.hadamard and self.pages is not None

    @property
    def packed_keys(self) -> bool:
        """Whether `k_seqs` has cumulative starts."""
        return self.packed and self.pages is None

    @property
    def free_columns(self) -> bool:
        """Whether a bias's columns are a sequence's keys and not k's rows, so that it may have any number."""
        return self.packed or self.pages is not None

    def scores_shape(self, columns: int | None) -> tuple[int, ...]:
        """The shape of a caller's full bias. It has `columns` if those are free, and otherwise k's number of rows."""
        shape = (*self.q.shape[:3], columns if self.free_columns and columns is not None else self.k.shape[2])
        return shape[1:] if self.packed else shape


class BackwardArgs(NamedTuple):
    """A call's backward pass. Each gradient is a view like that of the tensor that it belongs to."""

    forward: AttentionArgs  # of floats, with its `out` and `lse` filled
    d_out: torch.Tensor
    d_lse: torch.Tensor | None
    dq: torch.Tensor
    dk: torch.Tensor  # with q's batch entries, even if k has fewer
    dv: torch.Tensor
    # These two are fp32, or fp64 for fp64 operands. They start at zero, and are None unless they are wanted.
    d_bias: torch.Tensor | None  # 4-D, with an axis of 1 wherever the bias is broadcast
    d_sinks: torch.Tensor | None  # like the LSE: each row's term of its head's sum
    deterministic: bool = False

    @property
    def d_bias_by_score(self) -> torch.Tensor:
        """`d_bias`, broadcast as the bias is."""
        assert self.d_bias is not None
        assert self.forward.scores.bias is not None
        sizes = zip(self.d_bias.shape, self.forward.scores.bias.shape, strict=True)
        return self.d_bias.expand([full if own == 1 else own for own, full in sizes])


class MergeArgs(NamedTuple):
    """Outputs are `[batch, heads, rows, dim]` views, and LSEs `[batch, heads, rows]`."""

    outs: tuple[torch.Tensor, ...]
    lses: tuple[torch.Tensor, ...]
    out: torch.Tensor
    lse: torch.Tensor
    quant: Quantizing | None = None  # as for attention
    sinks: torch.Tensor | None = None  # [heads]
