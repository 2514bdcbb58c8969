"""The packs that a process has named, and the search for a kernel among them."""

import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from octile.runtime.compile.binary import Binary
from octile.runtime.packs.pack import Pack

_Loaded = TypeVar("_Loaded")
_warned: set[tuple[Pack, str]] = set()
_warning = threading.Lock()


class LoadedPacks(NamedTuple):
    packs: tuple[Pack, ...] = ()
    strict: bool = False  # a kernel that is in no pack is an error

    def has(self, key: str) -> bool:
        return any(key in pack.entries and pack.state(pack.entries[key]) == "ok" for pack in self.packs)

    def load(self, name: str, key: str, arch: str, load: Callable[[Binary], _Loaded]) -> _Loaded | None:
        """The first entry that is sound and that `load` takes. None means that the kernel may be compiled."""
        faults = []
        for pack in self.packs:
            if (entry := pack.entries.get(key)) is None:
                continue
            if entry.stale:
                faults.append(_warn_once(pack, "stale", _STALE))
                continue
            try:
                return load(pack.binary(entry))
            except ValueError as error:
                faults.append(_warn_once(pack, "damaged", f"is damaged at {name}: {error}"))
            except RuntimeError as error:
                cause = (
                    f"has {name} from Triton {entry.triton}, which does not load and may need a newer driver: {error}"
                )
                faults.append(_warn_once(pack, "refused", cause))
        faults += filter(None, (_why_useless(pack, arch) for pack in self.packs if key not in pack.entries))
        if self.strict:
            raise self.missing(name, arch, faults)
        return None

    def missing(self, name: str, arch: str, faults: list[str]) -> RuntimeError:
        searched = ", ".join(str(pack.path) for pack in self.packs)
        where = f"is in none of the packs ({searched})" if self.packs else "is needed, but no pack is loaded"
        advice = "To add it, save a trace() of this call and pass that to `octile build --trace`"
        return RuntimeError(". ".join((f"Strict mode: the kernel {name} for {arch} {where}", *faults, advice)))


_STALE = "is stale: some of its kernels' sources differ from this Octile's, so run `octile build --from-pack`"


def _why_useless(pack: Pack, arch: str) -> str | None:
    """What may have kept a kernel for this GPU out of a pack. An edit to a kernel can change its key too."""
    if not (ours := [entry for entry in pack.entries.values() if entry.arch == arch]):
        theirs = ", ".join(sorted({entry.arch for entry in pack.entries.values()})) or "no GPU"
        return _warn_once(pack, arch, f"was built for {theirs}, and this GPU is {arch}")
    return _warn_once(pack, "stale", _STALE) if any(entry.stale for entry in ours) else None


def _warn_once(pack: Pack, cause: str, predicate: str) -> str:
    fault = f"The kernel pack {pack.path} {predicate}"
    with _warning:
        is_new = (pack, cause) not in _warned
        _warned.add((pack, cause))
    if is_new:
        warnings.warn(fault, stacklevel=2)
    return fault


current = LoadedPacks()  # replaced whole, so that a thread never sees it half changed
