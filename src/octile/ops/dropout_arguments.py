"""A `Dropout` as torch operators take it, and its way from there to a back end."""

from typing import Any, NamedTuple

import torch

from octile.operands import checks
from octile.operands.calls import AttentionCall, Dropping
from octile.operands.dropout import Dropout
from octile.ops.layouts import scores_as_bhsk
from octile.runtime.offline import is_planning

DROPOUT_SCHEMA = (
    "float? dropout_p=None, Tensor? seed_tensor=None, SymInt seed=0, Tensor? offset_tensor=None, SymInt offset=0"
)


class DropoutArguments(NamedTuple):
    """The arguments of `DROPOUT_SCHEMA`, and the record, which only an `.out` operator takes."""

    p: float | None = None
    seed_tensor: torch.Tensor | None = None
    seed: int = 0
    offset_tensor: torch.Tensor | None = None
    offset: int = 0
    record: torch.Tensor | None = None

    def tensors(self) -> dict[str, torch.Tensor | None]:
        return {"dropout.seed": self.seed_tensor, "dropout.offset": self.offset_tensor, "dropout.record": self.record}

    def added_to(self, call: AttentionCall) -> AttentionCall:
        if self.p is None:
            return call
        record = self.record
        if record is not None:
            checks.check_shape("dropout.record", record, call.scores_shape(record.shape[-1] if record.ndim else None))
            record = scores_as_bhsk(record)
        seed = self.seed if self.seed_tensor is None else self.seed_tensor
        offset = self.offset if self.offset_tensor is None else self.offset_tensor
        return call._replace(dropout=Dropping(self.p, seed, offset, record))


def dropout_arguments(dropout: Any, device: torch.device) -> DropoutArguments:
    """A missing seed is drawn here, on `device`, so that the operator is a pure function."""
    checks.check_type("dropout", dropout, Dropout, "an octile.Dropout", optional=True)
    if dropout is None or (dropout.p == 0 and dropout.record is None):
        return DropoutArguments()
    seed = _drawn_seed(device) if dropout.seed is None else dropout.seed
    return DropoutArguments(dropout.p, *_tensor_or_int64(seed), *_tensor_or_int64(dropout.offset), dropout.record)


def _drawn_seed(device: torch.device) -> torch.Tensor:
    if not torch.compiler.is_compiling() and is_planning():  # which must leave the generator as it is
        return torch.empty((), dtype=torch.int64, device=device)
    return torch.randint(checks.INT64_MAX, (), device=device)


def _tensor_or_int64(value: torch.Tensor | int) -> tuple[torch.Tensor | None, int]:
    if isinstance(value, torch.Tensor):
        return value, 0
    return None, value - 2**64 if value > checks.INT64_MAX else value
