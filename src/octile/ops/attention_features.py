"""Attention's optional features as torch operators take them.

They come last in a schema, and have defaults. PyTorch leaves off the trailing arguments that equal their defaults, so
a call without features spends no time on them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from octile.operands.calls import MAX_ROWS, AttentionCall
from octile.ops.dropout_arguments import DROPOUT_SCHEMA, DropoutArguments
from octile.ops.score_arguments import SCORE_SCHEMA, ScoreArguments
from octile.ops.variant_arguments import VARIANT_SCHEMA, VariantArguments

FEATURES_SCHEMA = f"SymInt skip_short=0, {SCORE_SCHEMA}, {VARIANT_SCHEMA}, {DROPOUT_SCHEMA}"
_VARIANT_START = 1 + len(ScoreArguments._fields)
_DROPOUT_START = _VARIANT_START + len(VariantArguments._fields)


class Features(NamedTuple):
    skip_short: int
    scores: ScoreArguments
    variant: VariantArguments
    dropout: DropoutArguments

    def flat(self) -> tuple[Any, ...]:
        """The arguments of `FEATURES_SCHEMA`, and then dropout's record if there is one."""
        flat = (self.skip_short, *self.scores, *self.variant, *self.dropout)
        return flat[:-1] if self.dropout.record is None else flat

    def tensors(self) -> dict[str, torch.Tensor | None]:
        return {**self.scores.tensors(), **self.variant.tensors(), **self.dropout.tensors()}

    def added_to(self, call: AttentionCall) -> AttentionCall:
        """Check all that needs no values."""
        for feature in (self.scores, self.variant, self.dropout):
            call = feature.added_to(call)
        return call._replace(skip_short=min(self.skip_short, MAX_ROWS))


def gathered_features(flat: Sequence[Any]) -> Features | None:
    """The inverse of `Features.flat`, less any trailing defaults."""
    if not flat:
        return None
    return Features(
        flat[0],
        ScoreArguments(*flat[1:_VARIANT_START]),
        VariantArguments(*flat[_VARIANT_START:_DROPOUT_START]),
        DropoutArguments(*flat[_DROPOUT_START:]),
    )
