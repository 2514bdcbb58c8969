"""Generation and perplexity in terms of text, for any network that can extend tokens and score them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import torch

from octile.models._continuation import Continuation
from octile.models._numbers import check_whole
from octile.models._progress import tracked
from octile.models._prompts import Prompt, listed, prompt_tokens
from octile.models._sampling import Sampling
from octile.models._source import Source
from octile.models._tokens import Tokens, batches, checked_texts, prefix_for, token_rows
from octile.operands.checks import INT64_MAX, check_positive, check_type

BATCH_TOKENS = 32_768


class Request(NamedTuple):
    """The checked arguments of one call."""

    batches: list[list[Continuation]]
    most_tokens: int
    sampling: Sampling

    @property
    def continuations(self) -> list[Continuation]:
        return [each for batch in self.batches for each in batch]


def end_tokens(source: Source) -> list[int]:
    """Return the tokens that end a text. Nothing else is read of generation_config.json."""
    fallback = getattr(source.config.get_text_config(), "eos_token_id", None)
    tokens = source.json("generation_config.json").get("eos_token_id", fallback)
    tokens = tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
    for token in tokens:
        check_whole("eos_token_id", token, 0, INT64_MAX)
    return list(tokens)


class TextModel(ABC):
    tokenizer: Any
    device: torch.device
    _source: Source
    _stops: list[int]  # the end tokens

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """The most tokens of a prompt and its continuation together."""

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> str: ...

    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[str]: ...

    def generate(  # type: ignore[misc]  # the overloads do not repeat the options
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        chat: bool = False,
        batch_tokens: int = BATCH_TOKENS,
    ) -> str | list[str]:
        """Return each prompt's continuation, without the prompt. A single prompt gives a single string.

        Args:
            prompts: Each is a text, a list of messages for the chat template, or a list of token ids. One that leaves
                no room for `max_new_tokens` loses its beginning, with a warning.
            max_new_tokens: A continuation ends there, or at the model's end-of-text token.
            temperature: 0 takes the likeliest token. Above that, tokens are drawn.
            top_k: Draws from only this many of the likeliest tokens.
            top_p: And of those, from the fewest whose probabilities add up to this.
            seed: Makes the same call draw the same tokens again. By default PyTorch's generator is used.
            stop: A continuation ends before the first of these strings.
            chat: Puts each text into the model's chat template, as a user's message.
            batch_tokens: The most tokens, old and new, that the cache holds at once.
        """
        each, is_single = listed(prompts)
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        request = self._request(each, max_new_tokens, sampling, stop, chat, batch_tokens)
        self._complete(request)
        texts = [continuation.text for continuation in request.continuations]
        return texts[0] if is_single else texts

    @torch.no_grad()
    def perplexity(self, text: str, *, window: int = 512, windows: int | None = None) -> float:
        """Return the perplexity on the first `windows` runs of `window` tokens, or on all of them.

        Each run starts afresh. If the cache has 8 bits, every token attends through it, as it would in decode.
        """
        check_type("text", text, str, "a string")
        check_positive("window", window)
        if not 2 <= window <= self.max_tokens:
            raise ValueError(f"window is {window}, but must be from 2 to the model's limit of {self.max_tokens}")
        if windows is not None:
            check_positive("windows", windows)
            text = prefix_for(self.tokenizer, text, window * windows)
        ids = token_rows(self.tokenizer, [text])[0].ids
        runs = [ids[start : start + window] for start in range(0, len(ids) - 1, window)][:windows]
        if not runs:
            raise ValueError(f"the text has {len(ids)} tokens, and perplexity takes at least two")
        loss = torch.stack([self._loss(run) for run in tracked(runs, "Scoring")]).sum()
        return float(torch.exp(loss / sum(len(run) - 1 for run in runs)))

    def _request(
        self,
        prompts: Sequence[Any],
        most_tokens: int,
        sampling: Mapping[str, Any],
        stop: str | Iterable[str],
        chat: bool,
        batch_tokens: int = BATCH_TOKENS,
    ) -> Request:
        check_positive("max_new_tokens", most_tokens)
        sampler, stops = (
            Sampling(self.device, **sampling),
            checked_texts("stop", [stop] if isinstance(stop, str) else stop),
        )
        if "" in stops:
            raise ValueError("stop holds an empty string, which would end every text at once")
        if (limit := self.max_tokens - most_tokens) <= self.tokenizer.num_special_tokens_to_add():
            raise ValueError(f"max_new_tokens is {most_tokens}, which leaves a prompt no room in {self.max_tokens}")
        runs = batches(self._prompt_tokens(prompts, limit, chat), batch_tokens, most_tokens)
        started = [
            [Continuation(self.tokenizer, row.ids, most_tokens, self._stops, stops) for row in run] for run in runs
        ]
        return Request(started, most_tokens, sampler)

    def _prompt_tokens(self, prompts: Sequence[Any], limit: int, chat: bool = False) -> list[Tokens]:
        """An empty prompt becomes the token that a text begins with, or else the one that ended the last."""
        rows = prompt_tokens(self.tokenizer, prompts, chat, limit, self._source.config.get_text_config().vocab_size)
        openers = [token for token in (self.tokenizer.bos_token_id, *self._stops) if token is not None]
        if not openers and not all(row.ids for row in rows):
            raise ValueError(f"a prompt is empty, and {self._source.name} has no token to begin a text with")
        return [Tokens(row.ids or openers[:1]) for row in rows]

    @abstractmethod
    def _complete(self, request: Request, watcher: Callable[[], None] | None = None) -> None:
        """Extend every continuation to its end, and call `watcher` after each step."""

    @abstractmethod
    def _loss(self, ids: list[int]) -> torch.Tensor:
        """The sum of the negative log-likelihoods of every token but the first."""
