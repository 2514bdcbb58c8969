"""Folding leading axes together, which makes a view where the strides allow and a copy where they do not."""

import itertools

import torch


def rows_are_evenly_spaced(x: torch.Tensor) -> bool:
    axes = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size != 1]
    return x.numel() == 0 or all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


def copy_back(output: torch.Tensor, folded: torch.Tensor) -> None:
    if folded.data_ptr() != output.data_ptr():
        output.copy_(folded.view(output.shape))
