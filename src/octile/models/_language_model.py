"""A decoder's layers between its embedding and its head: from tokens to more tokens, or to their loss."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from octile.models._graph import Repeated, graph_lock
from octile.models._llama import Llama
from octile.models._pages import Pages, Step
from octile.models._progress import tracked
from octile.models._projection import Projection, Site
from octile.models._tokens import Packed, Tokens, pack
from octile.models._weights import Weights

_SCORED_AT_ONCE = 1_024  # tokens, each with a logit for the whole vocabulary
_STEPS_BETWEEN_LOOKS = 8  # on a GPU, where looking at the tokens makes the host wait
_NO_TOKEN = -1  # chosen from logits that are not finite, so that the host learns of them when it reads the tokens


class Prefilled(NamedTuple):
    batch: Packed
    hidden: torch.Tensor  # [tokens, width]
    next_step: Step


class LanguageModel:
    def __init__(self, layers: Llama, weights: Weights, config: Any) -> None:
        vocabulary, width = config.vocab_size, layers.shape.width
        self.projections = layers.projections
        self._layers, self._device = layers, weights.device
        self._words = weights.floats("model.embed_tokens.weight", vocabulary, width)
        if config.tie_word_embeddings and "lm_head.weight" not in weights.tensors:
            self._head = Projection(self._words.T, None, None, weights.dtype)
        else:
            self._head = weights.projection(Site(("lm_head",), (vocabulary,), width, bias=False))

    def prefill(self, rows: Sequence[Tokens], room: int = 0, through_codes: bool = False) -> Prefilled:
        """Run the rows into a new cache, with `room` for more tokens after each.

        With `through_codes`, they attend to what an 8-bit cache makes of their keys and values.
        """
        batch = pack(rows, len(self._words), self._device)
        pages = Pages([len(row.ids) + room for row in rows], self._device)
        caches = self._layers.empty_caches(pages.count)
        step = pages.prefill(caches, batch, reads_cache=through_codes and caches[0].k_scale is not None)
        return Prefilled(batch, self._hidden(batch.ids, step), pages.decode(caches, step.lengths))

    def loss(self, ids: list[int]) -> torch.Tensor:
        """The sum of the negative log-likelihoods of every token but the first."""
        batch, hidden, _ = self.prefill([Tokens(ids)], through_codes=True)
        parts = zip(hidden[:-1].split(_SCORED_AT_ONCE), batch.ids[1:].long().split(_SCORED_AT_ONCE), strict=True)
        losses = [
            torch.nn.functional.cross_entropy(self._logits(x), following, reduction="sum") for x, following in parts
        ]
        return torch.stack(losses).double().sum()

    def continuations(
        self, prompts: Sequence[Tokens], most_tokens: int, temperature: float, stops: Sequence[int]
    ) -> list[list[int]]:
        """Each prompt's new tokens, up to the first that is one of `stops`. Non-finite logits raise ValueError."""
        with graph_lock(self._device):  # the graph is dropped as the inner call returns
            return self._continuations(prompts, most_tokens, temperature, stops)

    def _continuations(
        self, prompts: Sequence[Tokens], most_tokens: int, temperature: float, stops: Sequence[int]
    ) -> list[list[int]]:
        batch, hidden, step = self.prefill(prompts, room=most_tokens)
        latest = self._choose(hidden[batch.starts[1:] - 1], temperature)
        del hidden

        def decode() -> None:
            latest.copy_(self._choose(self._hidden(latest.clamp(min=0), step), temperature))
            step.advance()

        repeat, chosen = Repeated(decode, self._device), latest.new_empty(most_tokens, len(prompts))
        stop_ids = latest.new_tensor([*stops, _NO_TOKEN])
        interval = _STEPS_BETWEEN_LOOKS if self._device.type == "cuda" else 1
        for index in tracked(range(most_tokens), "Generating"):
            if index:
                repeat()
            chosen[index] = latest
            if (index + 1) % interval == 0 and torch.isin(chosen[: index + 1], stop_ids).any(0).all():
                break
        rows = [list(itertools.takewhile(lambda x: x not in stops, row)) for row in chosen[: index + 1].T.tolist()]
        if any(_NO_TOKEN in row for row in rows):
            raise ValueError(
                f"there is a NaN or an infinity in the model's logits: its values overflow {self._words.dtype}"
            )
        return rows

    def _hidden(self, ids: torch.Tensor, step: Step) -> torch.Tensor:
        return self._layers(self._words.index_select(0, ids), step)

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._head(hidden, out_dtype=torch.float32)
        return logits

    def _choose(self, hidden: torch.Tensor, temperature: float) -> torch.Tensor:
        logits = self._logits(hidden)
        finite = logits.amax(1).isfinite()  # a NaN anywhere in a row makes its maximum NaN
        if temperature:  # the largest under Gumbel noise is a draw from the softmax, and needs no synchronisation
            logits -= temperature * torch.empty_like(logits).exponential_().log_()
        return logits.argmax(1).where(finite, _NO_TOKEN)
