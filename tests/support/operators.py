"""Checking the torch operator behind a public function, without knowing its schema."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class OperatorSpy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "octile":
            self.calls.append((operator, args, kwargs))
        return operator(*args, **kwargs or {})


def assert_operator_passes_opcheck(call):
    with OperatorSpy() as spy:
        call()
    ((operator, args, kwargs),) = spy.calls
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))  # opcheck would compare the poison too
    assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}
