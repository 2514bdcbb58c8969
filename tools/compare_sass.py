"""Compare the SASS of two commits, of a commit and the working tree, or of packs.

    python tools/compare_sass.py main                    # against the working tree
    python tools/compare_sass.py HEAD~2 HEAD --preset encoder
    python tools/compare_sass.py old-pack new-pack --match 'attention_*' --summary

Each commit is built by its own `octile build`, under the installed Triton, with `--preset all` unless presets or traces
are named. Kernels are matched by name and architecture. Their instructions, threads, registers and shared memory are
compared; entry names and line numbers are not. The exit status is 0 if all are the same, 1 if any differs or is on one
side only, and 2 on an error.

A commit can build only the traces that it can read. Octile 0.1.0 reads version 1 alone, for which later commits build
every tiling, so compare with it by presets.
"""

import argparse
import difflib
import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from building import ToolError, build, new_parser, run
from sass import instructions, read_pack, resources

from octile.runtime.compile.binary import Binary

ROOT = Path(__file__).resolve().parents[1]

_Kernels = dict[str, set[Binary]]  # by name and architecture
_Listing = tuple[str, ...]  # a line of resources, and then the instructions


def _export(commit: str, folder: Path) -> Path:
    """Copy a commit's `src` into `folder`, and return it. The repository's own files are left alone."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", "--end-of-options", commit, "src"], capture_output=True)
    if archive.returncode:
        raise ToolError(f"{commit} is neither a pack nor a commit: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def _kernels_of(side: str | None, options: argparse.Namespace) -> _Kernels:
    """Return the kernels of a pack, of a commit, or for None of the working tree."""
    with tempfile.TemporaryDirectory() as folder:
        if side is not None and Path(side, "manifest.json").exists():
            pack = Path(side)
        else:
            pack, source = Path(folder, "pack"), ROOT / "src" if side is None else _export(side, Path(folder))
            search_path = os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")]))
            build(pack, options, variables={"PYTHONPATH": search_path})
        kernels: _Kernels = defaultdict(set)
        for name, arch, binary in read_pack(pack, options.match):
            kernels[f"{name} ({arch})"].add(binary)
    return kernels


def _listings(binaries: set[Binary]) -> set[_Listing]:
    """Addresses are left out, or one added instruction would change every line after it."""
    codes = {binary: list(instructions(binary).values()) for binary in binaries}
    return {(resources(binary, code), *code) for binary, code in codes.items()}


def _differences(old: set[Binary], new: set[Binary]) -> list[tuple[_Listing, _Listing]]:
    """Return the listings under one name that have no equal on the other side, paired in order of length."""
    if old == new:
        return []
    before, after = _listings(old), _listings(new)
    removed, added = (sorted(side, key=lambda lines: (len(lines), lines)) for side in (before - after, after - before))
    return list(zip_longest(removed, added, fillvalue=()))


def _describe(name: str, old: _Listing, new: _Listing, summary: bool) -> Iterator[str]:
    if not (old and new):
        yield f"{name}: only in the {'old' if old else 'new'}"
        return
    yield f"{name}: differs"
    for side, lines in (("old", old), ("new", new)):
        yield f"  {side}: {lines[0]}, {len(lines) - 1} instructions"
    if not summary:
        yield from difflib.unified_diff(old[1:], new[1:], f"old/{name}", f"new/{name}", lineterm="")


def main(arguments: list[str] | None = None) -> int:
    parser = new_parser(__doc__)
    parser.add_argument("old", help="a commit, or a pack's folder")
    parser.add_argument("new", nargs="?", help="a commit, or a pack's folder (default: the working tree)")
    parser.add_argument("--match", default="*", metavar="PATTERN", help="compare only these names; * is a wildcard")
    parser.add_argument("--summary", action="store_true", help="name the kernels that differ, without the diff")
    options = parser.parse_args(arguments)
    if not (options.preset or options.trace):
        options.preset = ["all"]
    old, new = _kernels_of(options.old, options), _kernels_of(options.new, options)
    if not (names := sorted({*old, *new})):
        raise ToolError(f"no kernel's name matches {options.match!r}")
    same = 0
    for name in names:
        differences = _differences(old[name], new[name])
        same += not differences
        for before, after in differences:
            print(*_describe(name, before, after, options.summary), sep="\n")
    print(f"{same} of {len(names)} names have the same SASS")
    return int(same < len(names))


if __name__ == "__main__":
    run(main)
