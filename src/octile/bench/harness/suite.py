"""What a benchmark is made of: a suite holds groups, a group holds cases, and a case prepares trials."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch

Contender = Callable[[], Any]  # returns a tensor, or whatever else its trial's `error` takes
Check = Callable[[Any], float]  # how far a contender's result lies from the reference's
Context = Callable[[], AbstractContextManager[Any]]
Unit = Literal["TFLOP/s", "GB/s", "tokens/s", "µs"]

_Inputs = TypeVar("_Inputs")
_Result = TypeVar("_Result")


def bound(peers: Mapping[str, Callable[[_Inputs], _Result]], inputs: _Inputs) -> dict[str, Callable[[], _Result]]:
    """Return each peer's function with `inputs` as its argument, not yet called."""
    return {name: partial(peer, inputs) for name, peer in peers.items()}


class Peer(NamedTuple):
    """An optional peer's call. It has a check and a tolerance of its own if it rounds differently from us."""

    call: Contender
    error: Check | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class Trial:
    """One set of random inputs, and the calls that are raced on them."""

    ours: Contender
    peers: Mapping[str, Contender]
    error: Check
    peer_errors: Mapping[str, Check] = field(default_factory=dict)  # for the peers whose result is not meant to be ours
    context: Context = nullcontext  # surrounds our eager calls, and is entered before the host's clock starts
    # From a library that may be missing, so each is built only for a race. One that fails costs only its own column.
    optional_peers: Mapping[str, Callable[[], Peer]] = field(default_factory=dict)
    fallback_peers: Mapping[str, Callable[[], Peer]] = field(default_factory=dict)  # likewise, if no other can race


@dataclass(frozen=True)
class Case:
    """One shape. It allocates nothing until `prepare` is called."""

    name: str
    work: float  # operations or bytes a call, as the group's unit says
    input_bytes: int
    tolerance: float
    prepare: Callable[[torch.device], Trial]
    # For planning and proving packs, if the peers are slow to prepare or need a GPU, or if our call changes each time.
    without_peers: Callable[[torch.device], Trial] | None = None
    on_host: bool = False  # the time is the host's for an eager call, and not the GPU's
    # Up to so many trials at once, if that is cheaper than calling `prepare` for each. Only the first is checked.
    rotation: Callable[[torch.device, int], list[Trial]] | None = None
    peer_tolerance: float | None = None  # if the peers compute more coarsely than we do
    haste: float = 1  # by how much its bursts and rests are shortened

    def prepare_ours(self, device: torch.device) -> Trial:
        """Return a trial that may lack its peers. On the meta device, this must read no values."""
        return (self.without_peers or self.prepare)(device)


@dataclass(frozen=True)
class Group:
    """Cases that are summed up in one geometric mean."""

    name: str
    title: str
    unit: Unit
    cases: Sequence[Case]
    caveat: Callable[[], str | None] = lambda: None  # what to tell the user before it runs, such as a missing peer


@dataclass(frozen=True)
class Suite:
    """The groups of one `octile bench` command."""

    name: str
    summary: str
    groups: Sequence[Group]

    def select(self, names: Sequence[str]) -> list[Group]:
        return select(self.name, self.groups, names)


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Group = TypeVar("_Group", bound=_Named)


def select(suite: str, groups: Sequence[_Group], names: Sequence[str]) -> list[_Group]:
    """Return the named groups in the suite's order, or all of them if none is named. `*` is a wildcard."""
    known = [group.name for group in groups]
    for name in names:
        if not any(fnmatchcase(each, name) for each in known):
            raise ValueError(f"the {suite} suite has no group {name!r}; choose from {', '.join(known)}")
    return [group for group in groups if not names or any(fnmatchcase(group.name, name) for name in names)]
