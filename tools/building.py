"""What the tools share: the options that say which kernels to build, and running `octile build` with them."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import octile


class ToolError(Exception):
    """A tool cannot do its work. Its message is printed, and the exit status is 2."""


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that are passed on to `octile build`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="sm_90", help="the architecture to compile for (default: %(default)s)")
    parser.add_argument("--preset", action="append", default=[], help="a preset of `octile build`; may be repeated")
    parser.add_argument("--trace", action="append", default=[], metavar="FILE", help="a saved trace; may be repeated")
    parser.add_argument("--jobs", type=int, help="processes that compile (default: one for each core)")
    return parser


def run(main: Callable[[], int]) -> None:
    """Exit with the status that `main` returns, or with 2 after a `ToolError`."""
    try:
        sys.exit(main())
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def build(
    pack: Path, options: argparse.Namespace, more: Sequence[str] = (), variables: Mapping[str, str] | None = None
) -> None:
    """Run `octile build` in a new process, with `more` arguments and further environment variables."""
    command = [sys.executable, "-m", "octile", "build", str(pack), f"--arch={options.arch}", *more]
    command += [f"--preset={name}" for name in options.preset] + [f"--trace={path}" for path in options.trace]
    if options.jobs is not None:
        command.append(f"--jobs={options.jobs}")
    child = subprocess.run(command, env={**os.environ, **(variables or {})}, stdout=subprocess.DEVNULL, check=False)
    if child.returncode:
        raise ToolError(f"`octile build` failed with status {child.returncode}")


def _plan(call: Callable[[], object], arch: str) -> None:
    try:
        found = octile.support(call, arch=arch)
    except ValueError as error:
        raise ToolError(error) from error
    if not found:
        raise ToolError(f"a call cannot be planned for {arch}: {found.reason}")


def save_trace(calls: Iterable[Callable[[], object]], arch: str, path: Path) -> None:
    """Write the trace from which `octile build` compiles the kernels of these calls on meta tensors."""
    with octile.trace() as traced:
        for call in calls:
            _plan(call, arch)
    traced.save(path)
