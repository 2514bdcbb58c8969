"""Orders for kernels: what `octile build` is asked to compile, and what a saved trace holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from octile.runtime.files import Format, typed
from octile.runtime.recipe import key_of, recipe_of
from octile.runtime.sources import source_hash
from octile.runtime.trace import Kernel

_FORMAT = Format("octile-trace", 1, "a saved trace")


class Order(NamedTuple):
    name: str
    arch: str
    source_hash: str  # of the Octile that planned it
    recipe: dict

    @property
    def key(self) -> str:
        return key_of(self.recipe, self.arch)


def orders_for(kernels: Iterable[Kernel]) -> list[Order]:
    return distinct(Order(plan.name, gpu.label, source_hash(), recipe_of(plan, kinds)) for plan, kinds, gpu in kernels)


def distinct(orders: Iterable[Order]) -> list[Order]:
    """Plans with different names may come to the same binary."""
    by_key: dict[str, Order] = {}
    for order in orders:
        by_key.setdefault(order.key, order)
    return list(by_key.values())


def write_orders(path: Path, orders: Iterable[Order]) -> None:
    _FORMAT.write(path, [order._asdict() for order in orders])


def read_orders(path: Path) -> list[Order]:
    return _FORMAT.read(path, lambda record: Order(*(typed(record, *field) for field in Order.__annotations__.items())))
