"""Checks of `Sequences`: their types, their shapes and, where that is affordable, their values."""

from typing import Any

import torch

from octile.operands.calls import AttentionCall
from octile.operands.checks import INDICES, check_dtype, check_int, check_shape, check_type
from octile.operands.sequences import Sequences, spans
from octile.ops.paged_arguments import check_page_values


def sequence_names(encoder: bool) -> tuple[str, str]:
    """What the caller knows the queries' and the keys' `Sequences` as."""
    return ("seqs", "seqs") if encoder else ("q_seqs", "k_seqs")


def index_tensors(name: str, seqs: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The starts and the lengths, as an operator takes them."""
    check_type(name, seqs, Sequences, "an octile.Sequences", optional=True)
    if seqs is None:
        return None, None
    check_type(f"{name}.starts", seqs.starts, torch.Tensor, "a tensor", optional=True)
    check_type(f"{name}.lengths", seqs.lengths, torch.Tensor, "a tensor", optional=True)
    if seqs.max_length is not None:
        check_int(f"{name}.max_length", seqs.max_length)
    return seqs.starts, seqs.lengths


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


def check_sequence_values(call: AttentionCall) -> None:
    """This waits for the device."""
    q_name, k_name = sequence_names(call.encoder)
    _check_spans(q_name, call.q_seqs, call.sequences, call.q.shape[2], call.packed)
    if call.pages is None:
        _check_spans(k_name, call.k_seqs, call.sequences, call.k.shape[2], call.packed)
    else:
        check_page_values(call, call.pages)
    record = None if call.dropout is None else call.dropout.record
    for name, scores in (("bias", call.bias), ("dropout.record", record)):
        if call.free_columns and scores is not None:
            k_spans = spans(call.k_seqs, call.sequences, call.k.shape[2], call.packed_keys)
            _check_columns(name, scores, [keys for _, keys, _ in k_spans])


def as_one_sequence(call: AttentionCall) -> AttentionCall:
    """A packed call without starts, as a batch of one. That needs no index tensors, and so no kernel to fill them."""
    keys, bias, dropout = call.k.shape[2], call.bias, call.dropout
    if bias is not None:
        _check_columns("bias", bias, [keys])
        bias = bias[..., :keys]
    if dropout is not None and dropout.record is not None:
        _check_columns("dropout.record", dropout.record, [keys])
        dropout = dropout._replace(record=dropout.record[..., :keys])
    return call._replace(packed=False, bias=bias, dropout=dropout)


def _check_columns(name: str, scores: torch.Tensor, key_counts: list[int]) -> None:
    for index, keys in enumerate(key_counts):
        if keys > scores.shape[3]:
            raise ValueError(
                f"{name} has {scores.shape[3]} columns but sequence {index} has {keys} keys; "
                "it needs a column for each key of the longest sequence"
            )


def _check_spans(name: str, seqs: Sequences, count: int, rows: int, packed: bool) -> None:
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
