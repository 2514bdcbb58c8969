"""Variants and their cases.

A variant fixes all that is compiled into a kernel: dtypes, head sizes and features. Each of its cases then draws what
is free: shapes, lengths, strides and data.
"""

import random
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch

CASES_EACH = 180


class Variant(NamedTuple):
    name: str
    backend: str  # whose limits its traits keep to
    check: Callable
    traits: SimpleNamespace

    def run(self, backend, seed):
        """One case, which depends on nothing but its seed."""
        rng = random.Random(seed)
        torch.manual_seed(rng.getrandbits(63))
        self.check(rng, backend, self.traits)

    def failures(self, backend, seed, cases=CASES_EACH):
        """Run its cases. A wrong result does not stop the others, since how many fail says what kind of fault it is."""
        found = []
        for case_seed in (f"{seed}/{self.name}/{case}" for case in range(cases)):
            try:
                self.run(backend, case_seed)
            except AssertionError:
                found.append(f"seed {case_seed!r}: {traceback.format_exc(limit=-3)}")
            except Exception as error:
                raise RuntimeError(f"seed {case_seed!r} of {self.traits} raised {error!r}") from error
        return found


class Family(NamedTuple):
    check: Callable  # takes a random.Random, a back end and the traits
    counts: dict[str, int]  # of variants, by back end
    choices: dict[str, list]  # by trait
    portable_only: dict[str, list]  # more choices, which the Hopper kernels do not take

    def variants(self, seed):
        for backend, count in self.counts.items():
            name = f"{self.check.__name__}-{backend}"
            rng, more = random.Random(f"{seed}/{name}"), self.portable_only if backend == "portable" else {}
            hands = {trait: dealt(rng, values + more.get(trait, []), count) for trait, values in self.choices.items()}
            for number in range(count):
                traits = SimpleNamespace(**{trait: hand[number] for trait, hand in hands.items()})
                yield Variant(f"{name}-{number}", backend, self.check, traits)


def family(choices, portable_only=None, **counts):
    return lambda check: Family(check, counts, choices, portable_only or {})


def dealt(rng, values, count):
    """No value comes again before all have come."""
    rounds = (rng.sample(values, len(values)) for _ in range(-(-count // len(values))))
    return rng.sample([value for hand in rounds for value in hand][:count], count)


def now_and_then(*values, off=None):
    """A feature that one variant in three has, so that there are plain kernels too."""
    return [*values, *[off] * 2 * len(values)]
