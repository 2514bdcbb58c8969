"""Orders for kernels: what `octile build` is asked to compile, and what a saved trace holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from octile.runtime.arguments import flatten
from octile.runtime.files import Format, typed
from octile.runtime.gpu import Gpu
from octile.runtime.offline import Planning
from octile.runtime.plan import Plan
from octile.runtime.recipe import key_of, recipe_of
from octile.runtime.sources import source_hash

_FORMAT = Format("octile-trace", 1, "a saved trace")


class Order(NamedTuple):
    name: str
    arch: str
    source_hash: str  # of the Octile that planned it
    recipe: dict

    @property
    def key(self) -> str:
        return key_of(self.recipe, self.arch)


def order_of(plan: Plan, kinds: tuple[Any, ...], gpu: Gpu) -> Order:
    return Order(plan.name, gpu.label, source_hash(), recipe_of(plan, kinds))


def planned_orders(state: Planning) -> list[Order]:
    kernels = ((launch.plan, flatten(launch.arguments, []), gpu) for launch, gpu in state.launches if launch.programs)
    return distinct(order_of(*kernel) for kernel in dict.fromkeys(kernels))


def distinct(orders: Iterable[Order]) -> list[Order]:
    """Plans with different names may come to the same binary."""
    by_key: dict[str, Order] = {}
    for order in orders:
        by_key.setdefault(order.key, order)
    return list(by_key.values())


def write_orders(path: Path, orders: Iterable[Order]) -> None:
    _FORMAT.write(path, [order._asdict() for order in distinct(orders)])


def read_orders(path: Path) -> list[Order]:
    return _FORMAT.read(path, lambda record: Order(*(typed(record, *field) for field in Order.__annotations__.items())))
