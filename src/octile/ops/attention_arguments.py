"""Attention's arguments as its torch operators take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from octile.ops.attention_features import FEATURES_SCHEMA, Features, gathered_features
from octile.ops.attention_operands import Names, operand_names
from octile.ops.eight_bit_arguments import EIGHT_BIT_SCHEMA, EightBitArguments
from octile.ops.paged_arguments import NOT_PAGED, PAGED_SCHEMA, PagedArguments
from octile.ops.quant_arguments import QUANT_SCHEMA, QuantArguments

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_starts, Tensor? q_lengths, Tensor? k_starts, Tensor? k_lengths, "
    "str layout, float? scale, SymInt left, SymInt right, bool bottom_right, SymInt? max_length, SymInt? splits, "
    f"bool encoder, str? backend, {QUANT_SCHEMA}"
)
OPTIONAL_SCHEMA = f"{PAGED_SCHEMA}, {EIGHT_BIT_SCHEMA}, {FEATURES_SCHEMA}"
NO_EIGHT_BIT = EightBitArguments()


class Arguments(NamedTuple):
    """What both operators take."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_starts: torch.Tensor | None
    q_lengths: torch.Tensor | None
    k_starts: torch.Tensor | None
    k_lengths: torch.Tensor | None
    layout: str
    scale: float | None
    left: int
    right: int
    bottom_right: bool
    max_length: int | None
    splits: int | None
    encoder: bool
    backend: str | None
    quant: QuantArguments
    paged: PagedArguments | None
    eight_bit: EightBitArguments
    features: Features | None

    @property
    def names(self) -> Names:
        return operand_names(self.encoder, self.paged is not None)

    def tensors(self) -> dict[str, torch.Tensor | None]:
        """By the names that the caller knows."""
        named = _by_name(self.names.operands, self[:3])
        if self.encoder:
            named |= {"seqs.starts": self.q_starts, "seqs.lengths": self.q_lengths}
        else:
            named |= {"q_seqs.starts": self.q_starts, "q_seqs.lengths": self.q_lengths}
            if self.paged is None:
                named |= {"k_seqs.starts": self.k_starts, "k_seqs.lengths": self.k_lengths}
            else:
                named |= {"page_table": self.paged.table, "lengths": self.k_lengths}
        if self.eight_bit is not NO_EIGHT_BIT:
            named |= _by_name(self.names.scales, self.eight_bit.scales)
        return named if self.features is None else named | self.features.tensors()


def _by_name(names: tuple[str, str, str], tensors: Sequence[Any]) -> dict[str, torch.Tensor | None]:
    q, k, v = names
    if q == k:  # three parts of one tensor
        k, v = f"{q}'s k", f"{q}'s v"
    return {q: tensors[0], k: tensors[1], v: tensors[2]}


_QUANT_START = Arguments._fields.index("quant")
_OWN_START = _QUANT_START + len(QuantArguments._fields)
_EIGHT_BIT_START = len(NOT_PAGED)
_FEATURES_START = _EIGHT_BIT_START + len(NO_EIGHT_BIT)


def gathered(flat: Sequence[Any], own: int) -> tuple[Arguments, Sequence[Any]]:
    """What both operators take, and the `own` arguments of one, which lie between `SCHEMA`'s and the optional ones."""
    quant, optional = QuantArguments(*flat[_QUANT_START:_OWN_START]), flat[_OWN_START + own :]
    paged = PagedArguments(*optional[:_EIGHT_BIT_START]) if optional and optional[0] is not None else None
    scales = optional[_EIGHT_BIT_START:_FEATURES_START]
    groups = quant, paged, EightBitArguments(*scales) if scales else NO_EIGHT_BIT
    features = gathered_features(optional[_FEATURES_START:])
    return Arguments._make((*flat[:_QUANT_START], *groups, features)), flat[_OWN_START : _OWN_START + own]
