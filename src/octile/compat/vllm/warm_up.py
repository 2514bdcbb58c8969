"""Loading kernels while vLLM starts, so that no request waits for the compiler."""

import os
from collections.abc import Callable
from contextlib import nullcontext

import torch

from octile.runtime.gpu import installed
from octile.runtime.launch.preload import preload
from octile.runtime.offline import dry_run
from octile.runtime.trace import Trace, launched_by, recording

_calls = Trace()  # of all this process's warm-ups, if `OCTILE_VLLM_TRACE` asks for them


def warm_up(calls: Callable[[], object], device: torch.device) -> None:
    """Load on `device` every kernel that `calls` would launch. The calls are planned, and not run.

    Their tensors may be on the meta device. Dtypes and alignment must be those of the real calls.
    """
    if (gpu := installed(device)) is None:
        return
    path = os.environ.get("OCTILE_VLLM_TRACE")
    with dry_run(gpu) as planned, recording(_calls) if path else nullcontext():
        calls()
    if path and planned.launches:
        _calls.save(path.replace("{rank}", str(_rank())))
    preload(launched_by(planned.launches, gpu), device)


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
