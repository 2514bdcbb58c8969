"""From texts to batches of tokens that lie end to end, with no padding."""

import itertools
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from octile import Sequences
from octile.operands.checks import check_positive, check_type

_SHORTEST_PREFIX = 16_384  # characters

_tokenizing = threading.Lock()  # a tokenizer keeps each call's truncation as its own state, which threads would share


class Tokens(NamedTuple):
    """One text, or one pair."""

    ids: list[int]
    types: list[int] | None = None  # which text of a pair each token is from, for the models that ask


class Packed(NamedTuple):
    """A batch on the device. Each tensor is `[tokens]`."""

    ids: torch.Tensor
    types: torch.Tensor
    positions: torch.Tensor
    seqs: Sequences

    @property
    def starts(self) -> torch.Tensor:
        assert self.seqs.starts is not None
        return self.seqs.starts


class Text(Protocol):
    """A string, or a file that is read only as far as it is sliced."""

    def __getitem__(self, span: slice, /) -> str: ...


def checked_texts(argument: str, texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise TypeError(f"{argument} must be a list of strings, not {type(texts).__name__}")
    texts = list(texts)
    for index, text in enumerate(texts):
        check_text(f"{argument}[{index}]", text)
    return texts


def check_text(name: str, text: str) -> None:
    check_type(name, text, str, "a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from error


def token_rows(tokenizer: Any, texts: Sequence[str | tuple[str, str]], **options: Any) -> list[Tokens]:
    """Call the tokenizer, from any thread."""
    if not texts:
        return []
    with _tokenizing:
        encoded = tokenizer(list(texts), verbose=False, **options)
    return list(map(Tokens, encoded["input_ids"], encoded.get("token_type_ids") or itertools.repeat(None)))


def prefix_for(tokenizer: Any, text: Text, count: int) -> str:
    """Return a prefix that begins with the text's first `count` tokens and has more, or else the whole text.

    A tokenizer takes many times a text's size in memory, even to truncate it. A cut changes the tokens near it,
    so a prefix is trusted only if one of twice its length begins with the same tokens.
    """
    size = max(_SHORTEST_PREFIX, count)
    while len(start := text[: 2 * size]) == 2 * size:
        shorter, longer = token_rows(tokenizer, [start[:size], start], add_special_tokens=False)
        if len(shorter.ids) > count and shorter.ids[:count] == longer.ids[:count]:
            return start[:size]
        size *= 2
    return start


def tokenize(tokenizer: Any, texts: Sequence[str | tuple[str, str]], limit: int, **options: Any) -> list[Tokens]:
    """Whatever has more than `limit` tokens is cut, with one warning."""
    if tokenizer.truncation_side == "right":
        texts = [prefix_for(tokenizer, text, limit) if isinstance(text, str) else text for text in texts]
    rows = token_rows(tokenizer, texts, **options)
    if long := [index for index, row in enumerate(rows) if len(row.ids) > limit]:
        warnings.warn(f"cutting {len(long)} of {len(rows)} texts to the limit of {limit} tokens", stacklevel=2)
        cut = token_rows(tokenizer, [texts[index] for index in long], truncation=True, max_length=limit, **options)
        for index, row in zip(long, cut, strict=True):
            rows[index] = row
    return rows


def batches(rows: Sequence[Tokens], batch_tokens: int, room: int = 0) -> list[list[Tokens]]:
    """Runs of rows that fit in `batch_tokens`, with `room` for more tokens after each. A longer row goes alone."""
    check_positive("batch_tokens", batch_tokens)
    runs: list[list[Tokens]] = []
    free = 0
    for row in rows:
        if len(row.ids) + room > free:
            runs.append([])
            free = batch_tokens
        runs[-1].append(row)
        free -= len(row.ids) + room
    return runs


def pack(rows: Sequence[Tokens], vocabulary: int, device: torch.device) -> Packed:
    lengths = [len(row.ids) for row in rows]
    ids = [token for row in rows for token in row.ids]
    if max(ids) >= vocabulary:  # on a GPU, looking it up would end the process
        raise ValueError(f"the tokenizer gave token {max(ids)}, but the model's vocab_size is {vocabulary}")
    types = [kind for row in rows for kind in row.types or [0] * len(row.ids)]
    positions = [position for length in lengths for position in range(length)]
    starts = [0, *itertools.accumulate(lengths)]
    *columns, offsets = (torch.tensor(x, dtype=torch.int32, device=device) for x in (ids, types, positions, starts))
    return Packed(columns[0], columns[1], columns[2], Sequences(offsets, max_length=max(lengths)))
