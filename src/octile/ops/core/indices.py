"""Checks of `Sequences` and other index tensors. Those that read values wait for the device."""

import torch

from octile.operands.checks import INDICES, check_dtype, check_shape
from octile.operands.sequences import Sequences, spans


def count_packed(name: str, seqs: Sequences) -> int:
    if seqs.starts is None:
        raise ValueError(f"packed (3-D) tensors need {name}=Sequences(starts=...), with B + 1 cumulative positions")
    if seqs.starts.ndim != 1 or seqs.starts.shape[0] == 0:
        raise ValueError(f"{name}.starts must hold B + 1 cumulative positions, but has shape {list(seqs.starts.shape)}")
    return seqs.starts.shape[0] - 1


def check_sequence_shapes(name: str, seqs: Sequences, count: int, packed: bool) -> None:
    if packed:
        count_packed(name, seqs)
    for field, tensor, entries in (
        ("starts", seqs.starts, count + 1 if packed else count),
        ("lengths", seqs.lengths, count),
    ):
        if tensor is not None:
            check_dtype(f"{name}.{field}", tensor.dtype, INDICES)
            check_shape(f"{name}.{field}", tensor, (entries,))


def check_spans(name: str, seqs: Sequences, count: int, rows: int, packed: bool) -> None:
    for index, (start, length, limit) in enumerate(spans(seqs, count, rows, packed)):
        for position, row in ((index, start), (index + 1, limit)):
            if not 0 <= row <= rows:
                raise ValueError(f"{name}.starts[{position}] is {row}, but must be from 0 to the tensor's {rows} rows")
        if limit < start:
            raise ValueError(f"{name}.starts falls from {start} to {limit} at entry {index + 1}; it must not decrease")
        if not 0 <= length <= limit - start:
            raise ValueError(
                f"{name}.lengths[{index}] is {length}, but must be from 0 to {limit - start}: "
                f"the sequence lies between rows {start} and {limit}"
            )


def check_indices(name: str, indices: torch.Tensor, allowed: range, why: str) -> None:
    wide = indices.long()
    if bad := ((wide < allowed.start) | (wide >= allowed.stop)).nonzero()[:1].tolist():
        value = int(wide[tuple(bad[0])])
        raise ValueError(f"{name}{bad[0]} is {value}, but must be from {allowed.start} to {allowed.stop - 1}: {why}")
