"""Turn transformers' description of a mask into a window and lengths. Only what those cannot say is made dense."""

from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from octile import Sequences
from octile.compat._transformers_lazy_mask import UNLIMITED, Mask, Shape, Visibility, lazy_mask
from octile.compat._transformers_pattern import Pattern, Predicate, pattern_of


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Predicate = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> torch.Tensor:
    """The mask interface. The offsets are the first query's and the first key's positions in the whole text."""
    dtype = dtype if dtype.is_floating_point else torch.float32  # some models describe their input by its token ids
    shape = (batch_size, 1, q_length, kv_length)
    is_token = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if is_token is not None and is_token.shape[1] != kv_length:
        is_token = is_token[:, kv_offset : kv_offset + kv_length]
    end = q_offset + (q_length - kv_offset)  # a new tensor, if any: a static cache advances its offset in place
    pattern = pattern_of(mask_function)
    if pattern is not None and (mask := _without_scores(pattern, shape, end, is_token, device)) is not None:
        return lazy_mask(mask, Visibility(pattern, end, is_token), dtype, device)
    dense = masking_utils.sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    return lazy_mask(Mask(UNLIMITED, shape, bias=dense), Visibility(Pattern(), end, dense), dtype, device)


def _without_scores(
    pattern: Pattern,
    shape: Shape,
    end: int | torch.Tensor,
    is_token: torch.Tensor | None,
    device: torch.device | str,
) -> Mask | None:
    """The mask, unless it takes a value for each score. A static cache keeps `end` on the device."""
    batch, _, queries, keys = shape
    mask = Mask((pattern.left, pattern.right), shape)
    on_device = isinstance(end, torch.Tensor)
    ends_align = not on_device and end == keys  # a window counts from the bottom right
    if pattern.documents is not None:
        whole_rows = ends_align and is_token is None and pattern.documents.shape == (batch, queries) == (batch, keys)
        return _packed(mask, pattern.documents) if whole_rows and not is_tracing(pattern.documents) else None
    if ends_align or mask.window == UNLIMITED:
        return mask if is_token is None else _padded(mask, is_token, None)
    if pattern.right != 0 or (not on_device and end > keys):
        return None
    if is_token is not None:
        return _padded(mask, is_token, end)
    lengths = end.expand(batch) if isinstance(end, torch.Tensor) else torch.full((batch,), end, device=device)
    return mask._replace(k_seqs=Sequences(lengths=lengths))


def _padded(mask: Mask, is_token: torch.Tensor, end: int | torch.Tensor | None) -> Mask:
    """No query sees a key from `end` on."""
    is_token = is_token.bool()
    batch, _, queries, keys = mask.shape
    flags = is_token.view(batch, 1, 1, keys)
    if batch == queries == 1 and end is None:  # a lone text is seldom padded, so finding its start would waste a launch
        return Mask(mask.window, mask.shape, bias=flags)
    starts = is_token.view(torch.uint8).argmax(dim=1)
    if queries > 1 and not is_tracing(is_token) and (spans := _as_spans(mask, is_token, starts, end)) is not None:
        return spans
    # There may be padding after `starts`, and a decode step must not wait to see. So the kernel reads the flags too.
    lengths = None if end is None else (end - starts).clamp(min=0)
    return Mask(mask.window, mask.shape, None, Sequences(starts, lengths), flags)


def _as_spans(mask: Mask, is_token: torch.Tensor, starts: torch.Tensor, end: int | torch.Tensor | None) -> Mask | None:
    """The mask as starts and lengths alone, if they can say it. This waits for the device."""
    _, _, queries, keys = mask.shape
    is_token = is_token if end is None else is_token[:, : int(end)]
    width, lengths = is_token.shape[1], is_token.sum(dim=1)
    stops = starts + lengths
    late_tokens = is_token & (torch.arange(width, device=is_token.device) >= stops[:, None])
    has_holes, is_full, pads_right = torch.stack([late_tokens.any(), is_token.all(), (stops < width).any()]).tolist()
    if has_holes:
        return None
    if is_full and width == keys:
        return mask
    mask = mask._replace(k_seqs=Sequences(starts, lengths))
    if mask.window == UNLIMITED or not pads_right:
        return mask
    # The keys now end before the queries do. If both begin together, the window can count from there instead.
    return mask._replace(q_seqs=Sequences(starts), align="top_left") if width == queries else None


def _packed(mask: Mask, documents: torch.Tensor) -> Mask | None:
    """The mask as packed sequences, if each document makes one run. This waits for the device."""
    steps = documents.diff(dim=1, prepend=documents[:, :1] - 1).flatten()
    if (steps < 0).any():
        return None
    seqs = Sequences(torch.nn.functional.pad(steps, (0, 1), value=1).nonzero()[:, 0])
    return mask._replace(q_seqs=seqs, k_seqs=seqs, packed=True)
