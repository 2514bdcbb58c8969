"""Fill a kernel cache on a machine with no GPU, so that a GPU machine need not compile.

    python tools/fill_cache.py build/cache --suite launch --suite gemm --preset decoder
    OCTILE_CACHE=build/cache octile bench launch         # on the GPU machine

Both machines need the same Triton and the same source of the kernels. An entry's key holds the architecture and nothing
else about the card. Kernels that the cache already has are not compiled again.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import triton
from building import ToolError, build, new_parser, run, save_trace

from octile.bench import _SUITES
from octile.bench.harness.suite import Case


def _run_on_meta(case: Case) -> None:
    case.prepare_ours(torch.device("meta")).ours()


def _suite_calls(names: list[str]) -> Iterator[Callable[[], None]]:
    for suite in _SUITES:
        if suite.name in names:
            yield from (partial(_run_on_meta, case) for group in suite.groups for case in group.cases)


def _entries(cache: Path) -> int:
    return len(list(cache.glob("*.kernel")))


def main(arguments: list[str] | None = None) -> int:
    parser = new_parser(__doc__)
    parser.add_argument("cache", type=Path, help="the folder that OCTILE_CACHE will name")
    suites = [suite.name for suite in _SUITES]
    parser.add_argument("--suite", action="append", default=[], choices=suites, help="Octile's side of a suite")
    parser.add_argument("--import", action="append", default=[], dest="modules", help="a module with a trace's hooks")
    options = parser.parse_args(arguments)
    if not (options.preset or options.suite or options.trace):
        parser.error("give --preset, --suite or --trace")
    before = _entries(options.cache)
    with tempfile.TemporaryDirectory() as folder:
        if options.suite:
            options.trace.append(Path(folder, "suites.json"))
            save_trace(_suite_calls(options.suite), options.arch, options.trace[-1])
        imports = [f"--import={module}" for module in options.modules]
        # Every kernel of a pack passes through the disk cache, so the pack itself can be thrown away.
        build(Path(folder, "pack"), options, imports, {"OCTILE_CACHE": str(options.cache)})
    if not (after := _entries(options.cache)):
        raise ToolError(f"cannot write to {options.cache}")
    print(f"{options.cache} has {after} kernels, of which {after - before} are new, from Triton {triton.__version__}")
    return 0


if __name__ == "__main__":
    run(main)
