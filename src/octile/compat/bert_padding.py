"""flash-attn's `bert_padding`: between a padded batch and packed sequences. All three functions are differentiable."""

import torch

from octile.compat._flash_calls import check_axes, check_indices
from octile.operands.checks import check_shape, check_type

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """The rows of `input`, `[N, ...]`, that `indices`, `[T]`, names.

    >>> index_first_axis(torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([2, 0])).tolist()
    [[3.0], [1.0]]
    """
    check_type("input", input, torch.Tensor, "a tensor")
    check_indices("indices", indices, "T")
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """Pack a batch's real tokens. This waits for the device, since their number decides a shape.

    Args:
        hidden_states: `[B, S, ...]`.
        attention_mask: `[B, S]`, bools or ints, which are not 0 for a real token.
        unused_mask: Likewise, for the tokens that are packed too but are not in use.

    Returns:
        The tokens `[T, ...]`; their `indices` among the B × S; `cu_seqlens`, int32 `[B + 1]`; the most tokens that a
        sequence has; and `seqused`, int32 `[B]`, which counts only the real ones.

    >>> mask = torch.tensor([[1, 1, 0], [0, 0, 1]])
    >>> tokens, indices, cu_seqlens, longest, _ = unpad_input(torch.randn(2, 3, 8), mask)
    >>> tokens.shape, indices.tolist(), cu_seqlens.tolist(), longest
    (torch.Size([3, 8]), [0, 1, 5], [0, 2, 3], 2)
    """
    check_type("hidden_states", hidden_states, torch.Tensor, "a tensor")
    check_axes("attention_mask", attention_mask, "B", "S")
    check_shape("attention_mask", attention_mask, hidden_states.shape[:2])
    packed = real = attention_mask != 0
    if unused_mask is not None:
        check_axes("unused_mask", unused_mask, "B", "S")
        check_shape("unused_mask", unused_mask, real.shape)
        packed = real | (unused_mask != 0)
    indices = packed.flatten().nonzero().flatten()
    lengths = torch.nn.functional.pad(packed.sum(1, dtype=torch.int32), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max()), real.sum(1, dtype=torch.int32)


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undo `unpad_input`: from `[T, ...]` to `[batch, seqlen, ...]`, with zeros for the padding.

    >>> pad_input(torch.tensor([7.0, 8.0, 9.0]), torch.tensor([0, 1, 5]), 2, 3).tolist()
    [[7.0, 8.0, 0.0], [0.0, 0.0, 9.0]]
    """
    check_type("hidden_states", hidden_states, torch.Tensor, "a tensor")
    check_indices("indices", indices, "T")
    check_shape("indices", indices, hidden_states.shape[:1])
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy_(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))
