"""Loading kernels while vLLM starts, so that no request waits for the compiler."""

from collections.abc import Callable

import torch

from octile.runtime.gpu import installed
from octile.runtime.launch import registry
from octile.runtime.offline import dry_run
from octile.runtime.trace import kernels_in, trace


def warm_up(calls: Callable[[], object], device: torch.device) -> None:
    """Load on `device` every kernel that `calls` would launch. The calls are planned, and not run.

    Their tensors may be on the meta device. Dtypes, strides and alignment must be those of the real calls.
    """
    if (gpu := installed(device)) is None:
        return
    with dry_run(gpu), trace() as planned:
        calls()
    for kernel, kinds, _ in kernels_in(planned):
        registry._kernel(kernel, device, kinds)
