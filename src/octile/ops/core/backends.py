"""Which back end runs a call, and how its launches reach the GPU."""

import importlib.util
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from typing import Annotated, NamedTuple

import torch

from octile.operands import checks
from octile.operands.quantized import FP8_FNUZ
from octile.ops.core import torch_private
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch, short_name
from octile.runtime.offline import LeftToReferenceError, current_dry_run, gpu_of
from octile.runtime.plans.slots import NotPlannableError, decide, deferred, drafting
from octile.runtime.trace import record, record_kernels

_FASTEST_FIRST = ("hopper", "portable", "reference")
Backend = Annotated[str | None, checks.one_of(*_FASTEST_FIRST, None)]


class Choice(NamedTuple):
    backend: str
    reason: str
    device: torch.device
    gpu: Gpu | None  # None on the reference

    def run(
        self, name: str, dtype: torch.dtype, reference: Callable[[], None], launches: Callable[[Gpu], list[Launch]]
    ) -> None:
        """Run the reference or the launches, and show that in `trace()`. Only `launches` may import Triton."""
        if self.gpu is None:
            reference()
            record(f"{name}_reference_{short_name(dtype)}", self.backend, None, self.reason)
            return
        if (state := current_dry_run()) is None:
            planned = _launch(launches, self.device, self.gpu)
        else:
            state.launches += (planned := launches(self.gpu))
        record_kernels(planned, self.gpu)
        *_, main = (launch.kernel for launch in planned if not launch.kernel.helper)
        notes = (launch.note for launch in planned if launch.note)
        record(main.name, self.backend, main.config, "; ".join((self.reason, *notes)))


def _launch(launches: Callable[[Gpu], list[Launch]], device: torch.device, gpu: Gpu) -> list[Launch]:
    from octile.runtime.launch import registry  # only now, because it needs Triton

    planned, stream = launches(gpu), 0
    if gpu.platform == "cuda":
        stream = deferred(torch_private.current_stream, device.index)
        # Any other kernel is right on fewer SMs than it was planned for, but a cooperative one could not start.
        if any(launch.kernel.cooperative for launch in planned):
            sms = decide(_available_sms, device.index, per_call=True)
            planned = planned if sms >= gpu.sms else launches(gpu._replace(sms=sms))
    registry.run(planned, device, stream)
    return planned


def _available_sms(device: int) -> int:
    from octile.runtime.launch.driver import available_sms  # only now, because it needs NVIDIA's bindings

    return available_sms(device, torch_private.current_stream(device))


def choose_backend(
    requested: str | None, device: torch.device, why_not: Callable[[str], str | None], fall_back: bool = True
) -> Choice:
    """The requested back end, or else the fastest that can run. `why_not` says why one cannot implement this call.

    Without `fall_back`, the reference is chosen only where the device has no kernels at all.
    """
    reason = "asked for by name" if requested else "the fastest back end"
    refusals = []
    for backend in (requested,) if requested else _FASTEST_FIRST:
        if backend == "reference":
            break
        obstacle = _device_obstacle(backend, device) or why_not(backend)
        if obstacle is None:
            return Choice(backend, reason, device, gpu_of(device))
        if requested:
            raise ValueError(f"backend={requested!r} cannot run this call: {obstacle}")
        reason = f"not {backend}: {obstacle}"
        refusals.append(reason)
    if not requested and not fall_back and _device_obstacle("portable", device) is None:
        raise ValueError(f"no kernel can run this call ({'; '.join(refusals)})")
    if drafting.get() is not None:
        raise NotPlannableError("the reference reads values")
    if current_dry_run() is not None:
        record("reference", "reference", None, reason)
        raise LeftToReferenceError
    if not requested and device.type == "cuda":
        _warn_if_no_kernels(device)
    return Choice("reference", reason, device, None)


def choose_memory_bound(requested: str | None, device: torch.device, tensors: Iterable[torch.Tensor | None]) -> Choice:
    """The back end of an operation on these tensors that has only a portable kernel."""
    has_fp64 = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    choice = choose_backend(requested, device, lambda _: "only the reference takes fp64" if has_fp64 else None)
    if choice.backend == "hopper":
        return choice._replace(backend="portable", reason="memory bounds this operation, so Hopper shares its kernel")
    return choice


def checks_values(device: torch.device) -> bool:
    """Whether to read a call's index tensors and check them."""
    return decide(lambda: checks.checks_values(device), per_call=True)


def check_format(name: str, dtype: torch.dtype | None, device: torch.device, backend: str | None) -> None:
    """Refuse an 8-bit dtype that this GPU lacks, rather than fall back to the slow reference in silence."""
    if dtype is None or backend == "reference" or (gpu := gpu_of(device)) is None:
        return
    if obstacle := format_obstacle(name, dtype, gpu):
        raise ValueError(obstacle)


def format_obstacle(name: str, dtype: torch.dtype, gpu: Gpu) -> str | None:
    if dtype == torch.float8_e4m3fn and isinstance(gpu.arch, int) and gpu.arch < 89:
        return f"{name} is {dtype}, which needs sm_89 or later, and this is {gpu.label}; use int8 or float8_e5m2"
    if dtype in FP8_FNUZ and gpu.platform != "hip":
        return f"{name} is {dtype}, which needs an AMD GPU, and this is {gpu.label}; use a type without fnuz"
    return None


def _device_obstacle(backend: str, device: torch.device) -> str | None:
    if (gpu := gpu_of(device)) is None:
        state = current_dry_run()
        return f"the tensors are on {state.device if state else device}, and kernels need a GPU"
    return _gpu_obstacle(backend, gpu)


@cache
def _gpu_obstacle(backend: str, gpu: Gpu) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if backend == "hopper" and gpu.arch != 90:
        return f"it needs a GPU of sm_90, and this is {gpu.label}"
    if isinstance(gpu.arch, int) and gpu.arch < 80:
        return f"it needs a GPU of sm_80 or later, and this is {gpu.label}"
    return None


@cache  # once for each device
def _warn_if_no_kernels(device: torch.device) -> None:
    if obstacle := _device_obstacle("portable", device):
        warnings.warn(f"Octile runs its slow reference on {device}: {obstacle}", stacklevel=2)
