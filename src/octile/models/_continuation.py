"""A prompt's new text as its tokens arrive: where it ends, and how much of it can be shown already."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from octile.models._sampling import NO_TOKEN

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what decoding makes of a character whose last bytes have yet to come


class Continuation:
    """It ends before an end token or a stop string, or after `most_tokens`. Later tokens are ignored.

    Attributes:
        ids: The prompt's tokens.
    """

    def __init__(
        self, tokenizer: Any, ids: list[int], most_tokens: int, end_tokens: Collection[int], stops: Sequence[str]
    ) -> None:
        self.ids, self.new, self.ended = ids, list[int](), False
        self._tokenizer, self._most_tokens, self._end_tokens, self._stops = tokenizer, most_tokens, end_tokens, stops
        self._prompt_text, self._shown = self._decoded(ids), 0

    def extend(self, tokens: Sequence[int]) -> None:
        """Take the next tokens. One that came from logits that are not finite raises ValueError."""
        if self.ended:
            return
        kept = list(itertools.takewhile(lambda token: token != NO_TOKEN and token not in self._end_tokens, tokens))
        self.new += kept
        is_stopped = bool(self._stops) and self._stop_in(self._whole_text()) is not None
        self.ended = is_stopped or len(kept) < len(tokens) or len(self.new) >= self._most_tokens
        if not is_stopped and len(kept) < len(tokens) and tokens[len(kept)] == NO_TOKEN:
            raise ValueError("there is a NaN or an infinity in the model's logits: its values overflow their dtype")

    @property
    def text(self) -> str:
        text = self._whole_text()
        return text[: self._stop_in(text)]

    def take(self) -> str:
        """Return the text that has not been taken yet, as far as no later token can change it."""
        text = self.text
        if not self.ended:
            text = text.rstrip(_INCOMPLETE)
            starts = (size for stop in self._stops for size in range(len(stop)) if text.endswith(stop[:size]))
            text = text[: len(text) - max(starts, default=0)]
        piece = text[self._shown :]
        self._shown += len(piece)
        return piece

    def _stop_in(self, text: str) -> int | None:
        """Return where the stop string starts that is complete first, so that it is the same however tokens arrive."""
        spans = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        return min(spans)[1] if spans else None

    def _whole_text(self) -> str:
        """Some tokenizers drop the space that a text begins with, so decode the new tokens in their context."""
        before, after = self._prompt_text, self._decoded(self.ids + self.new)
        return after.removeprefix(before) if after.startswith(before) else self._decoded(self.new)

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
