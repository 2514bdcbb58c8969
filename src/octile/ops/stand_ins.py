"""How an operator is planned: it runs on meta tensors, so that it can neither read nor write the caller's."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from octile.runtime.offline import LeftToReferenceError, current_planning

_ADDRESS_BITS = 60
_STORAGE_BITS = 48  # of the addresses that each meta storage is given

_Kernel = Callable[..., Any]


def plannable(usual: _Kernel, run: _Kernel, describe: _Kernel) -> _Kernel:
    """`usual`, which is `run` or `describe`, except while calls are being planned."""

    def kernel(*arguments: Any) -> Any:
        if (state := current_planning()) is None:
            return usual(*arguments)
        state.device = next(leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
        results = describe(*arguments)
        storages: dict[torch.UntypedStorage, int] = {}
        with suppress(LeftToReferenceError):
            run(*tree_map_only(torch.Tensor, lambda tensor: _stand_in(tensor, storages), arguments))
        return results

    return kernel


def _stand_in(tensor: torch.Tensor, storages: dict[torch.UntypedStorage, int]) -> torch.Tensor:
    """It reports the same address, on which alignment and overlap depend."""
    address = tensor.data_ptr()
    if tensor.is_meta:  # every meta storage starts at 0
        address += storages.setdefault(tensor.untyped_storage(), len(storages) + 1) << _STORAGE_BITS
    memory = torch.empty((1 << _ADDRESS_BITS) // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), address // tensor.itemsize)
