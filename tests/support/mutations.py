"""Seeded damage to JSON documents and to bytes, for fuzzing the readers of files."""

import copy
import json
import random

import pytest

ODD_VALUES = [
    *(None, True, 0, -1, 3, 2**31, 2**64, -(10**400), 0.5, float("nan"), float("inf")),
    *("", "x", "../x", "\0", "\ud800", "x" * 5000, [], [[]], [None], [0, "x"], {}, {"": None}),
]


def places(value):
    """Each container inside a document, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(rng, document):
    """A copy in which a few values are dropped, wrapped, or replaced by odd ones or by others of the document."""
    holder = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        spots = list(places(holder))
        # Half of the time near the top, which a document's many leaves would otherwise spare.
        shallow = [(parent, key) for parent, key in spots if isinstance(key, str)] if rng.random() < 0.5 else []
        (parent, key), (other, other_key) = rng.choice(shallow or spots), rng.choice(spots)
        replacements = rng.choice(ODD_VALUES), rng.choice(ODD_VALUES), other[other_key], [parent[key]]
        parent[key] = copy.deepcopy(rng.choice(replacements))
        if parent is not holder and rng.random() < 0.2:
            del parent[key]
    return holder[0]


def damaged(rng, data):
    """A copy that is cut short, or in which a run of bytes is dropped, doubled or overwritten."""
    start = rng.randrange(len(data))
    end = min(start + rng.choice([1, 1, 4, 100]), len(data))
    run = data[start:end]
    middle = rng.choice([b"", run * 2, rng.randbytes(len(run)), bytes(len(run))])
    return data[:start] if rng.random() < 0.2 else data[:start] + middle + data[end:]


def spoiled(seed, data):
    """A JSON file's bytes, with its values or its text changed."""
    rng = random.Random(seed)
    return damaged(rng, data) if seed % 4 == 0 else json.dumps(mutated(rng, json.loads(data))).encode()


def outcomes(read, seeds):
    """What `read` returned for each seed, or "refused"."""
    found = set()
    for seed in seeds:
        try:
            found.add(read(seed))
        except ValueError:
            found.add("refused")
        except Exception as error:
            pytest.fail(f"seed {seed} raised {error!r}")
    return found
