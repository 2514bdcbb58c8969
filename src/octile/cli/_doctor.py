"""`octile doctor`: what is installed, what would run where, and whether it gives the right results."""

import platform
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import torch
from rich import box
from rich.table import Column, Table

import octile
from octile._version import VERSION
from octile.cli._calls import on_random_inputs, relative_error
from octile.cli._kernels import summary
from octile.cli._terminal import fail, printable, stdout, with_progress
from octile.ops.core.packs import paths_in_environment
from octile.runtime.calls import operand
from octile.runtime.compile.disk_cache import cache_folder
from octile.runtime.gpu import Gpu, is_interpreting
from octile.runtime.offline import gpu_of
from octile.runtime.packs import examples, loaded
from octile.runtime.packs.examples import Example
from octile.runtime.packs.pack import read_pack


def doctor() -> None:
    """Print versions, the GPU, the packs and each operation's back end, and check each against the reference."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    _print_fact("Versions", ", ".join(_versions()))
    _print_fact("GPU", _describe_gpu(device))
    _print_fact("Cache", str(cache_folder()))
    _print_fact("Strict", "yes" if loaded.current.strict else "no")
    faults = _check_packs(gpu_of(device)) + _check_operations(device)
    if faults:
        fail("\n".join(faults))
    stdout.print("All checks passed.")


def _print_fact(label: str, text: str) -> None:
    stdout.print(f"{label + ':':<10}{printable(text)}", soft_wrap=True)


def _versions() -> Iterator[str]:
    yield from (f"octile {VERSION}", f"python {platform.python_version()}", f"torch {torch.__version__}")
    yield f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'absent'}"
    for name in ("triton", "cuda.bindings"):
        try:
            yield f"{name} {import_module(name).__version__}"
        except ImportError:
            yield f"{name} absent"


def _describe_gpu(device: torch.device) -> str:
    if is_interpreting():
        return "Triton's interpreter stands in for one"
    if (gpu := gpu_of(device)) is None:
        return "PyTorch finds none"
    name, count = torch.cuda.get_device_name(device), torch.cuda.device_count()
    return f"{name}, {gpu.label}, {gpu.sms} SMs ({device}, of {count})"


def _check_packs(gpu: Gpu | None) -> list[str]:
    faults = []
    for path in paths_in_environment():
        try:
            pack = read_pack(Path(path).expanduser())
        except ValueError as error:
            faults.append(f"OCTILE_KERNELS: {error}")
            continue
        states = list(map(pack.state, pack.entries.values()))
        _print_fact("Pack", summary(pack, states))
        if {*states} - {"ok"}:
            faults.append(f"{pack.path} has stale or damaged kernels; build it again")
    archs = {entry.arch for pack in loaded.current.packs for entry in pack.entries.values()}
    if archs and gpu is not None and gpu.label not in archs:
        faults.append(f"no pack has kernels for {gpu.label}")
    if not paths_in_environment():
        _print_fact("Packs", "OCTILE_KERNELS names none")
    return faults


def _one_of_each() -> list[Example]:
    """Calls that the presets hold too, where they have the operation."""
    dtype = torch.float16
    return [
        examples.prefill(dtype, 64, 130, packed=False),
        examples.encoder_attention(dtype, 64, [40, 70]),
        examples.decode(dtype, dtype, 64, group=4, batch=1, length=100),
        examples.cache_write(dtype, dtype, 64, tokens=20, rotating=True),
        examples.rotation(dtype, 64),
        examples.merge(dtype, 64),
        examples.linear(dtype, 100, 384, 384, bias=dtype),
        examples.rows("quantize", dtype, 384, quant=operand("Quant", dtype=torch.int8)),
        examples.rows("rms_norm", dtype, 2048),
        examples.rows("layer_norm", dtype, 384),
    ]


def _check_operations(device: torch.device) -> list[str]:
    table = Table("operation", "back end", Column("why", overflow="fold"), "in a pack", "check", box=box.SIMPLE_HEAD)
    faults, before = [], loaded.current
    loaded.current = before._replace(strict=False)  # the user's packs need not hold these calls
    try:
        for example in with_progress(_one_of_each(), "Checking"):
            found, fault = octile.support(on_random_inputs(example.call, device)), _fault(example, device)
            facts = found.backend or "none", found.reason, "yes" if found.precompiled else "no"
            table.add_row(example.call.function, *facts, "FAILED" if fault else "ok")
            faults += [f"{example.name}: {fault}"] if fault else []
    finally:
        loaded.current = before
    stdout.print(table)
    return faults


def _fault(example: Example, device: torch.device) -> str | None:
    try:
        error = relative_error(example.call, device)
    except Exception as failure:  # whatever it is, it is the diagnosis
        return repr(failure)
    return (
        None if error <= example.tolerance else f"its error is {error:.3g}, and at most {example.tolerance:g} would do"
    )
