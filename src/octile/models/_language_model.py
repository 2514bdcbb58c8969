"""A decoder's layers between its embedding and its head: from tokens to more tokens, or to their loss."""

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch

from octile import LatentCache
from octile.checkpoints.reader import Matrix, Weights
from octile.checkpoints.sites import Site
from octile.models._graph import Repeated, graph_lock
from octile.models._pages import Pages, Step
from octile.models._projection import Projection
from octile.models._sampling import Sampling
from octile.models._stack import Stack
from octile.models._tokens import Packed, Tokens, pack

_SCORED_AT_ONCE = 1_024  # tokens, each with a logit for the whole vocabulary


class Prefilled(NamedTuple):
    batch: Packed
    hidden: torch.Tensor  # [tokens, width]
    next_step: Step


def summed_loss(
    states: torch.Tensor, ids: torch.Tensor, to_logits: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The sum of the negative log-likelihoods of every token but the first. `states` has a row for each token."""
    parts = zip(states[:-1].split(_SCORED_AT_ONCE), ids[1:].long().split(_SCORED_AT_ONCE), strict=True)
    losses = [torch.nn.functional.cross_entropy(to_logits(x), following, reduction="sum") for x, following in parts]
    return torch.stack(losses).double().sum()


class LanguageModel:
    def __init__(self, layers: Stack, weights: Weights, config: Any) -> None:
        vocabulary, width = config.vocab_size, layers.shape.width
        self.projections = layers.projections
        self._layers, self._device = layers, weights.device
        self._words = weights.floats("model.embed_tokens.weight", vocabulary, width)
        if config.tie_word_embeddings and not any(name.startswith("lm_head.") for name in weights.tensors):
            head = Matrix(self._words, None)
        else:
            head = weights.matrix(Site(("lm_head",), (vocabulary,), width, bias=False))
        self._head = Projection.of(head, torch.float32)

    def prefill(self, rows: Sequence[Tokens], room: int = 0, through_codes: bool = False) -> Prefilled:
        """Run the rows into a new cache, with `room` for more tokens after each.

        With `through_codes`, they attend to what an 8-bit cache makes of their keys and values.
        """
        batch = pack(rows, len(self._words), self._device)
        pages = Pages([len(row.ids) + room for row in rows], self._device)
        caches = self._layers.empty_caches(pages.count)
        has_codes = (caches[0].kv if isinstance(caches[0], LatentCache) else caches[0].k).itemsize == 1
        step = pages.prefill(caches, batch, reads_cache=through_codes and has_codes)
        return Prefilled(batch, self._hidden(batch.ids, step), pages.decode(caches, step.lengths))

    def loss(self, ids: list[int]) -> torch.Tensor:
        batch, hidden, _ = self.prefill([Tokens(ids)], through_codes=True)
        return summed_loss(hidden, batch.ids, self._logits)

    @torch.no_grad()
    def new_tokens(
        self, prompts: Sequence[Tokens], most_tokens: int, sampling: Sampling, at_once: int
    ) -> Generator[list[list[int]], None, None]:
        """Yield the next `at_once` tokens of each prompt, until there are `most_tokens`. Each yield waits for the GPU.

        The caller may do anything between two yields, so the graph's lock is not held across them.
        """
        steps = self._steps(prompts, most_tokens, sampling)
        try:
            for _ in range(0, most_tokens, at_once):
                with graph_lock(self._device):
                    tokens = torch.stack(list(itertools.islice(steps, at_once)), 1).tolist()
                yield tokens
        finally:
            with graph_lock(self._device):
                steps.close()  # which drops the graph

    def _steps(
        self, prompts: Sequence[Tokens], most_tokens: int, sampling: Sampling
    ) -> Generator[torch.Tensor, None, None]:
        batch, hidden, step = self.prefill(prompts, room=most_tokens)
        logits = self._logits(hidden[batch.starts[1:] - 1])
        noise = sampling.draw(torch.empty_like(logits))
        latest = sampling.choose(logits, noise)
        del hidden, logits

        def decode() -> None:
            latest.copy_(sampling.choose(self._logits(self._hidden(latest.clamp(min=0), step)), noise))
            step.advance()

        repeat = Repeated(decode, self._device)
        for index in range(most_tokens):
            if index:
                sampling.draw(noise)
                repeat()
            yield latest.clone()

    def _hidden(self, ids: torch.Tensor, step: Step) -> torch.Tensor:
        return self._layers(self._words.index_select(0, ids), step)

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._head(hidden)
        return logits
