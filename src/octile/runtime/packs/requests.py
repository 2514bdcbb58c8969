"""Orders for kernels: what `octile build` is asked to compile, and what a saved trace holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from octile.runtime.compile.sources import source_hash
from octile.runtime.compile.spec import key_of, recipe_of
from octile.runtime.files import Format, typed
from octile.runtime.trace import Launched

_FORMAT = Format("octile-trace", 1, "a saved trace")
_MOST_LEVELS = 64  # from Python 3.12, `json` reads deeper nests than our own functions can walk


class CompileRequest(NamedTuple):
    name: str
    arch: str
    source_hash: str  # of the Octile that planned it
    recipe: dict

    @property
    def key(self) -> str:
        return key_of(self.recipe, self.arch)


def orders_for(kernels: Iterable[Launched]) -> list[CompileRequest]:
    return distinct(
        CompileRequest(kernel.name, gpu.label, source_hash(), recipe_of(kernel, kinds))
        for kernel, kinds, gpu in kernels
    )


def distinct(orders: Iterable[CompileRequest]) -> list[CompileRequest]:
    """Plans with different names may come to the same binary."""
    by_key: dict[str, CompileRequest] = {}
    for order in orders:
        by_key.setdefault(order.key, order)
    return list(by_key.values())


def write_orders(path: Path, orders: Iterable[CompileRequest]) -> None:
    _FORMAT.write(path, [order._asdict() for order in orders])


def read_orders(path: Path) -> list[CompileRequest]:
    return _FORMAT.read(path, _parse_order)


def _parse_order(record: dict[str, Any]) -> CompileRequest:
    order = CompileRequest(*(typed(record, *field) for field in CompileRequest.__annotations__.items()))
    if _is_deeper(order.recipe, _MOST_LEVELS):
        raise ValueError(f"a recipe is nested more than {_MOST_LEVELS} levels deep")
    return order


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
