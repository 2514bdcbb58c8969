"""From calls, and from the files that hold them, to the kernels that a pack needs."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton

from octile.runtime.calls import CallSample, PublicCall, Recorded, from_json
from octile.runtime.compile.binary import Binary
from octile.runtime.compile.sources import sources
from octile.runtime.compile.spec import key_of
from octile.runtime.files import PACK, TRACE, typed
from octile.runtime.gpu import NAMED, Gpu
from octile.runtime.kernel import Kernel
from octile.runtime.packs.pack import Entry, manifest_of, new_entry
from octile.runtime.packs.version1.guesses import guess_calls
from octile.runtime.packs.version1.specs import Guess
from octile.runtime.trace import Launched

# A dry run of a call on a GPU. It raises ValueError if no kernel takes the call, and it can be sent to a worker.
Planner = Callable[[PublicCall, Gpu], tuple[Launched, ...]]


class CompileRequest(NamedTuple):
    kernel: Kernel
    kinds: tuple[Any, ...]
    gpu: Gpu
    key: str
    call: PublicCall  # one that launches it

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def arch(self) -> str:
        return self.gpu.label

    def entry(self, binary: Binary) -> Entry:
        hashes = sources().hashes_of(self.kernel, self.kinds)
        return new_entry(self.name, self.key, self.arch, hashes, binary, triton.__version__)


class Saved(NamedTuple):
    """What a trace or a pack can be rebuilt from. Version 2 gives calls, and version 1 guesses."""

    calls: list[Recorded]
    guesses: list[Guess]

    @property
    def archs(self) -> set[str]:
        return {gpu.label for _, gpu in self.calls} | {guess.kernel.arch for guess in self.guesses}

    def cards(self, archs: Sequence[str], asked: Sequence[Gpu]) -> Callable[[str, Gpu | None], list[Gpu]]:
        """Return a function from a call's architecture and card to the cards on which to plan it.

        Those are its own, and one of each architecture for which the file has no calls. If its own architecture is not
        being built, they are one of each that is. Cards that were `asked` for take the place of the usual ones.
        """
        recorded, present = list(dict.fromkeys(gpu for _, gpu in self.calls)), self.archs

        @cache
        def cards_for(own: str, card: Gpu | None) -> list[Gpu]:
            found = [card or NAMED[own]] if own in archs else []
            for arch in archs:
                usual = [] if arch == own else [gpu for gpu in recorded if gpu.label == arch] or [NAMED[arch]]
                if arch == own or arch not in present or own not in archs:
                    found += [gpu for gpu in asked if gpu.label == arch] or usual
            return list(dict.fromkeys(found))

        return cards_for


def read_trace(path: Path) -> Saved:
    return TRACE.read(path, _saved)


def read_packs_calls(path: Path) -> Saved:
    return PACK.read(manifest_of(path), _saved)


def _saved(document: dict[str, Any]) -> Saved:
    if document["version"] == 1:
        return Saved([], guess_calls(typed(document, "kernels", list)))
    return Saved(list(map(from_json, typed(document, "calls", list))), [])


class Requests:
    """The distinct kernels of the calls that have been added, and a sample of those calls for the pack to keep."""

    def __init__(self, plan: Planner) -> None:
        self.by_key: dict[str, CompileRequest] = {}  # kernels with different names may come to the same binary
        self.sample = CallSample()
        self._plan = plan
        self._seen: set[Launched] = set()
        self._guessed: dict[Recorded, tuple[Launched, ...] | ValueError] = {}

    def add(self, call: PublicCall, gpu: Gpu) -> list[CompileRequest]:
        """Return the requests that no earlier call made. Raise ValueError if no kernel takes the call."""
        kernels = self._plan(call, gpu)
        self.sample.add(call, gpu, kernels)
        return self._request(call, kernels)

    def add_guess(self, guess: Guess, gpu: Gpu) -> str | None:
        """Add the calls that a version 1 kernel stands for. Return why it has no successor, if it has none."""
        names, refusal = set(), "no call in the file could have launched it"
        is_own_arch, wanted = gpu.label == guess.kernel.arch, _stem(guess.kernel.name)
        for call in (*guess.calls, *(guess.forced if is_own_arch else ())):
            if isinstance(kernels := self._try(call, gpu), ValueError):
                refusal = str(kernels)
            else:
                names |= self._keep(call, kernels)
        for search in guess.searches if is_own_arch else ():
            names |= self._keep_first(search, gpu, wanted)
        if not names:
            return refusal
        if "_swiglu" in wanted:  # version 1's epilogue was too long for some tiles that now always run ping-pong
            names |= {name.replace("_alternating", "") for name in names}
        return None if wanted in names or not is_own_arch else "its calls now take kernels of other names"

    def _keep_first(self, calls: Iterable[PublicCall], gpu: Gpu, name: str) -> set[str]:
        for call in calls:
            if not isinstance(kernels := self._try(call, gpu), ValueError) and name in _stems(kernels):
                return self._keep(call, kernels)
        return set()

    def _try(self, call: PublicCall, gpu: Gpu) -> tuple[Launched, ...] | ValueError:
        if (found := self._guessed.get((call, gpu))) is None:
            try:
                found = self._plan(call, gpu)
            except ValueError as error:
                found = ValueError(str(error))  # without the frames, which hold tensors
            self._guessed[call, gpu] = found
        return found

    def _keep(self, call: PublicCall, kernels: tuple[Launched, ...]) -> set[str]:
        """Nobody is known to have made a guessed call, so the sample gets it only if it needs a new kernel."""
        if new := self._request(call, kernels):
            self.sample.add(call, new[0].gpu, kernels)
        return _stems(kernels)

    def _request(self, call: PublicCall, kernels: Sequence[Launched]) -> list[CompileRequest]:
        new = []
        for kernel, kinds, gpu in (each for each in kernels if each not in self._seen):
            self._seen.add((kernel, kinds, gpu))
            if (key := key_of(kernel, kinds, gpu.label)) not in self.by_key:
                self.by_key[key] = CompileRequest(kernel, kinds, gpu, key, call)
                new.append(self.by_key[key])
        return new


def _stem(name: str) -> str:
    """Attention's name tells a scale for each head from one for a row of one head, though the binary is the same.

    Version 1's prefill kernel had no split-KV.
    """
    name = name.replace("_splitkv", "")
    return name.partition("_quant_")[0] if name.startswith(("attention", "encoder", "decode", "merge")) else name


def _stems(kernels: Iterable[Launched]) -> set[str]:
    return {_stem(kernel.name) for kernel, _, _ in kernels}
