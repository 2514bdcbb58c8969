"""`support`: whether a call would run, on what, and whether its kernels are in a pack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from octile.operands.checks import check_type
from octile.runtime.gpu import named_gpu
from octile.runtime.offline import dry_run
from octile.runtime.packs import loaded
from octile.runtime.trace import Launched, kernels_in, trace


@dataclass(frozen=True)
class Support:
    """What `support` found. It is true if `supported` is."""

    supported: bool  # the call would run, and not raise
    precompiled: bool  # kernels would run it, and a loaded pack has a sound copy of each
    backend: str | None  # None if nothing would run
    kernels: tuple[str, ...]  # in the order of their first launches
    reason: str  # why this back end, or why the call would raise

    def __bool__(self) -> bool:
        return self.supported


def support(function: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Support:
    """Check and plan `function(*args, **kwargs)`, without compiling, launching, reading or writing anything.

    Args:
        function: One of Octile's operations, or a function that calls several.
        arch: An architecture such as `"sm_90"`, which need not be here. The tensors may then be on any device, `"meta"`
            included. By default the answer is for the device that they are on.

    >>> q = torch.empty(1, 4096, 8, 128, dtype=torch.bfloat16, device="meta")
    >>> support(attention, q, q, q, causal=True).supported
    True
    >>> support(attention, q, q[..., :64], q[..., :64]).reason
    "k's head size is 64 but q's is 128; they must be equal"
    """
    check_type("function", function, Callable, "a function, such as octile.attention")
    gpu = None if arch is None else named_gpu(arch)
    try:
        with dry_run(gpu), trace() as calls:
            function(*args, **kwargs)
    except (ValueError, TypeError) as error:
        return Support(False, False, None, (), str(error))
    backends, reasons = (dict.fromkeys(getattr(call, field) for call in calls) for field in ("backend", "reason"))
    kernels = kernels_in(calls)
    names = tuple(dict.fromkeys(kernel.name for kernel, _, _ in kernels))
    precompiled = "reference" not in backends and _all_packed(kernels)
    reason = "; ".join(reasons) or "there is nothing to compute"
    return Support(True, precompiled, ", ".join(backends) or None, names, reason)


def _all_packed(kernels: list[Launched]) -> bool:
    if not kernels or not loaded.current.packs or any(gpu.platform != "cuda" for _, _, gpu in kernels):
        return not kernels

    from octile.runtime.compile.spec import key_of  # only now, because it needs Triton

    return all(loaded.current.has(key_of(kernel, kinds, gpu.label)) for kernel, kinds, gpu in kernels)
