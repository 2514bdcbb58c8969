"""The kernels that presets and benchmark suites would launch on a GPU, found without one."""

from collections.abc import Iterable, Iterator

import torch

from octile.bench._examples import META, Example
from octile.bench._presets import PRESETS
from octile.bench.harness.suite import Suite
from octile.ops.core.backends import format_obstacle
from octile.runtime.gpu import Gpu
from octile.runtime.offline import dry_run
from octile.runtime.packs.requests import CompileRequest, orders_for
from octile.runtime.trace import Launched, kernels_in, trace


def plan_preset(name: str, gpu: Gpu) -> Iterator[tuple[Example, list[CompileRequest]]]:
    """Yield each of a preset's calls that needs a kernel which no earlier one did, with those kernels."""
    seen: set[Launched] = set()
    for example in PRESETS[name](format_obstacle("", torch.float8_e4m3fn, gpu) is None):
        with dry_run(gpu), trace() as calls:
            example.prepare(META)()
        if new := [kernel for kernel in kernels_in(calls) if kernel not in seen]:
            seen.update(new)
            yield example, orders_for(new)


def plan_suites(suites: Iterable[Suite], gpu: Gpu) -> list[CompileRequest]:
    """Octile's own side of every case."""
    with dry_run(gpu), trace() as calls:
        for case in (case for suite in suites for group in suite.groups for case in group.cases):
            case.prepare_ours(META).ours()
    return orders_for(kernels_in(calls))
