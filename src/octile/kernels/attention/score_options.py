"""The built-in options that modify attention's scores: each one's declaration, and its check."""

from typing import NamedTuple, Protocol

import torch

from octile.operands import checks

_FP32 = torch.finfo(torch.float32)


class _Attention(Protocol):
    """What the checks read of the rest of a call."""

    @property
    def q(self) -> torch.Tensor: ...
    @property
    def packed(self) -> bool: ...
    @property
    def sequences(self) -> int: ...
    def scores_shape(self, columns: int | None) -> tuple[int, ...]: ...


class ScoreOptions(NamedTuple):
    """Each field is a keyword of the attention functions, and None when it is off. Comments give the checked form."""

    softcap: float | None = None  # positive
    # [batch, heads, rows, columns], broadcast by strides of 0. A column is a row of k or, if packed, a sequence's key.
    bias: torch.Tensor | None = None
    alibi: torch.Tensor | None = None  # [sequences, heads]
    sinks: torch.Tensor | None = None  # [heads]
    tree: torch.Tensor | None = None  # [batch, rows, drafts] bool. A row is a sequence's query or, if packed, q's row

    @property
    def flags(self) -> tuple[str, ...]:
        """The options that are on, as a kernel's name spells them. A bool bias is called "mask"."""
        is_mask = self.bias is not None and self.bias.dtype == torch.bool
        names = (name for name, value in zip(self._fields, self, strict=True) if value is not None)
        return tuple("mask" if name == "bias" and is_mask else name for name in names)

    def only(self, *flags: str) -> bool:
        """Whether no option is on but these. Shortcuts list the options that they allow, so a new one takes none."""
        return set(self.flags) <= set(flags)

    def checked(self, args: _Attention) -> "ScoreOptions":
        """The form that back ends read. This needs no values."""
        heads = args.q.shape[1]
        check_sinks(self.sinks, heads)
        return self._replace(
            softcap=_checked_softcap(self.softcap),
            bias=None if self.bias is None else _expanded_bias(self.bias, args),
            alibi=None if self.alibi is None else _expanded_slopes(self.alibi, args.sequences, heads),
            tree=None if self.tree is None else _expanded_tree(self.tree, args),
        )


def check_sinks(sinks: torch.Tensor | None, heads: int) -> None:
    if sinks is not None:
        checks.check_dtype("sinks", sinks.dtype, checks.FLOATS)
        checks.check_shape("sinks", sinks, (heads,))


def _checked_softcap(softcap: float | None) -> float | None:
    if not softcap:
        return None
    if not _FP32.tiny <= softcap <= _FP32.max:
        raise ValueError(f"softcap must be None, 0 or from {_FP32.tiny:.3g} to {_FP32.max:.3g}, not {softcap}")
    return softcap


def _expanded_bias(bias: torch.Tensor, args: _Attention) -> torch.Tensor:
    checks.check_dtype("bias", bias.dtype, (torch.bool, *checks.FLOATS))
    shape = args.scores_shape(bias.shape[-1] if bias.ndim and bias.shape[-1] != 1 else None)
    checks.check_broadcasts("bias", bias.shape, shape, "[H, tokens, max Sk] =" if args.packed else "[B, H, Sq, Sk] =")
    return bias.expand(shape)[None] if args.packed else bias.expand(shape)


def _expanded_slopes(alibi: torch.Tensor, sequences: int, heads: int) -> torch.Tensor:
    checks.check_dtype("alibi", alibi.dtype, checks.FLOATS)
    if tuple(alibi.shape) != ((heads,) if alibi.ndim == 1 else (sequences, heads)):
        raise ValueError(
            f"alibi must have shape [H] = [{heads}] or [B, H] = [{sequences}, {heads}], not {list(alibi.shape)}"
        )
    return alibi.expand(sequences, heads)


def _expanded_tree(tree: torch.Tensor, args: _Attention) -> torch.Tensor:
    checks.check_dtype("tree", tree.dtype, (torch.bool,))
    batches, _, rows, _ = args.q.shape
    if args.packed:
        if tree.ndim != 2 or tree.shape[0] != rows:
            raise ValueError(f"tree must have shape [tokens, n] = [{rows}, n] for a packed q, not {list(tree.shape)}")
        return tree[None]
    if tuple(tree.shape) != ((rows, rows) if tree.ndim == 2 else (batches, rows, rows)):
        raise ValueError(
            f"tree must have shape [Sq, Sq] = [{rows}, {rows}] or [B, Sq, Sq] = [{batches}, {rows}, {rows}], "
            f"not {list(tree.shape)}"
        )
    return tree.expand(batches, rows, rows)
