"""Turn transformers' description of a mask into a window and lengths, with no dense mask in between."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import masking_utils

from octile import Sequences

Window = tuple[int | None, int | None]


class Mask(NamedTuple):
    """Which keys each query sees. transformers builds it once a forward pass and hands it to every layer."""

    window: Window
    shape: tuple[int, int, int, int]  # of the dense mask that this stands for: [B, 1, Sq, Sk]
    key_starts: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    query_lengths: torch.Tensor | None = None

    @property
    def ndim(self) -> int:
        """transformers tells a finished mask from a padding mask by its rank."""
        return len(self.shape)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """PyTorch calls this when a model uses the mask as a tensor."""
        refuse("a model that applies the mask itself, outside transformers' attention interface")

    @property
    def q_seqs(self) -> Sequences | None:
        return None if self.query_lengths is None else Sequences(lengths=self.query_lengths)

    @property
    def k_seqs(self) -> Sequences | None:
        return None if self.key_lengths is None else Sequences(self.key_starts, self.key_lengths)


def refuse(feature: str) -> NoReturn:
    """Raise the error for something that the back end cannot honour."""
    raise ValueError(f'attn_implementation="octile" does not support {feature}; "eager" does')


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """The mask interface. The offsets are the first query's and the first key's positions in the whole text."""
    if isinstance(attention_mask, Mask):  # with a static cache, `generate` builds it ahead of the model
        return attention_mask
    window = _window_of(mask_function, local_size)
    shape = (batch_size, 1, q_length, kv_length)
    ignores_position = window == (None, None)
    first_query = q_offset - kv_offset  # a static cache keeps it on the device
    ends_align = isinstance(first_query, int) and first_query + q_length == kv_length
    if attention_mask is None and (ignores_position or ends_align):
        return Mask(window, shape)

    keys = torch.arange(kv_length, device=device)
    is_token = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device)
    if attention_mask is not None:
        is_token = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)[:, keys + kv_offset]
    if ignores_position:  # the queries may belong to another text, so the padding says nothing about them
        return Mask(window, shape, *_token_spans(is_token))

    # A window counts from the bottom right, so each row's queries must end where its keys do.
    if window[1] != 0 and first_query + q_length < kv_length:
        refuse("a two-sided window over keys that run past the last query")
    starts, lengths = _token_spans(is_token & (keys < first_query + q_length))
    return Mask(window, shape, starts, lengths, (starts + lengths - first_query).clamp(min=0))


def _window_of(predicate: Callable[..., Any], size: int | None) -> Window:
    """Return the window that equals one of transformers' mask predicates."""
    windows: dict[Callable[..., Any], Window] = {
        masking_utils.causal_mask_function: (None, 0),
        masking_utils.bidirectional_mask_function: (None, None),
    }
    if size is not None:
        windows[masking_utils.sliding_window_causal_mask_function(size)] = (size - 1, 0)
        windows[masking_utils.sliding_window_bidirectional_mask_function(size)] = (size, size)
    for known, window in windows.items():
        if predicate is known or _spell(predicate) == _spell(known):
            return window
    refuse(f"the mask pattern {_spell(predicate)}")


def _spell(predicate: Callable[..., Any]) -> str:
    """Spell out how a predicate was put together, as in `and_masks(sliding_window_overlay, causal_mask_function)`.

    Packing, chunks and image overlays are announced nowhere else: they arrive as closures round the plain predicate.
    """
    name = getattr(predicate, "__qualname__", repr(predicate)).partition(".<locals>")[0]
    captured = [cell.cell_contents for cell in getattr(predicate, "__closure__", None) or ()]
    parts = [_spell(part) for value in captured if isinstance(value, tuple) for part in value if callable(part)]
    return f"{name}({', '.join(parts)})" if parts else name


def _token_spans(is_token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return where each row's one run of tokens starts, and its length."""
    runs = is_token[:, 0] + (is_token[:, 1:] & ~is_token[:, :-1]).sum(dim=1)
    if (runs > 1).any():
        refuse("an attention_mask with holes (padding between two tokens of a row)")
    return is_token.int().argmax(dim=1), is_token.sum(dim=1)
