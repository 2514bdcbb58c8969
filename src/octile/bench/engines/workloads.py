"""The requests that an engine is sent: seeded random tokens, which all arrive at once."""

import functools
import random
from dataclasses import dataclass

Tokens = list[int]


@dataclass(frozen=True)
class Workload:
    """Each request is a prefix that the engine has cached, and then tokens that it has never seen."""

    name: str
    title: str
    requests: int
    fresh: tuple[int, int]  # the fewest and the most unseen tokens of a request
    new_tokens: int  # generated for each
    cached: tuple[int, int] = (0, 0)  # the shortest and the longest prefix

    @property
    def cache_tokens(self) -> int:
        """How many tokens the cache holds when every request has finished."""
        return self.requests * (sum(self.cached + self.fresh) // 2 + self.new_tokens)

    def prefixes(self, vocabulary: int) -> list[Tokens]:
        return _random_sequences(self.requests, self.cached, vocabulary, f"{self.name} prefixes")

    def prompts(self, vocabulary: int, turn: str) -> list[Tokens]:
        """Every turn has the same prefixes and as many unseen tokens, which are others and in another order."""
        unseen = _random_sequences(self.requests, self.fresh, vocabulary, f"{self.name} {turn}")
        return [prefix + tokens for prefix, tokens in zip(self.prefixes(vocabulary), unseen, strict=True)]

    def __str__(self) -> str:
        prefix = "{}–{} cached + ".format(*self.cached) if any(self.cached) else ""
        return f"{self.requests}×({prefix}{self.fresh[0]}–{self.fresh[1]}), {self.new_tokens} new"


@functools.cache
def _random_sequences(count: int, lengths: tuple[int, int], vocabulary: int, seed: str) -> list[Tokens]:
    """The lengths are evenly spaced, so that the work does not depend on the seed."""
    rng, (least, most) = random.Random(seed), lengths
    spaced = [least + (most - least) * n // max(count - 1, 1) for n in range(count)]
    rng.shuffle(spaced)
    return [rng.choices(range(vocabulary), k=length) for length in spaced]
