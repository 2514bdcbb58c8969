"""Print the registers, shared memory, spills and SASS of the kernels whose names match a pattern.

    python tools/sass.py 'gemm_hopper_bf16*' --pack my-pack --summary
    python tools/sass.py 'attention_hopper_bf16_d128_128x128_causal' --preset decoder

No GPU is needed. Of a preset, only the calls that launch a matching kernel are compiled.
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import triton
from building import ToolError, build, new_parser, run

from octile.cli import _calls
from octile.runtime.calls import Recorded, to_json
from octile.runtime.compile.binary import Binary, parse_binary
from octile.runtime.files import TRACE
from octile.runtime.gpu import NAMED
from octile.runtime.packs.presets import PRESETS
from octile.runtime.trace import Launched


class PackedKernel(NamedTuple):
    """One kernel of a pack. Several may have the same name, because a name does not spell out every argument."""

    name: str
    arch: str
    binary: Binary


def read_pack(pack: Path, pattern: str = "*") -> list[PackedKernel]:
    """Return the kernels whose names match. Any commit's pack will do, whatever its format version."""
    try:
        entries = json.loads((pack / "manifest.json").read_bytes())["kernels"]
        kernels = []
        for entry in entries:
            if fnmatchcase(entry["name"], pattern):
                file = pack / f"{entry['checksum']}.kernel"
                if (binary := parse_binary(file.read_bytes())) is None:
                    raise ToolError(f"{file} is damaged")
                kernels.append(PackedKernel(entry["name"], entry["arch"], binary))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ToolError(f"cannot read the pack {pack}: {error}") from error
    return kernels


def _cuobjdump(binary: Binary, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.code)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def instructions(binary: Binary) -> dict[int, str]:
    """Return the SASS instructions by address."""
    listing = _cuobjdump(binary, "-sass")
    return {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,6})\*/\s+(.*?);", listing)}


def resources(binary: Binary, code: Iterable[str]) -> str:
    """Return a line with the kernel's threads, registers, shared memory and spills. `code` is its instructions."""
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", _cuobjdump(binary, "-res-usage")))
    spills = re.findall(r"\b(STL|LDL)\b", "\n".join(code))
    return (
        f"{binary.threads} threads, {usage['REG']} registers, {binary.shared_bytes} bytes of shared memory, "
        f"{usage['STACK']} bytes of stack, {spills.count('STL')} spill stores, {spills.count('LDL')} spill loads"
    )


def _preset_calls(presets: list[str], pattern: str, arch: str) -> Iterator[Recorded]:
    """Yield the first call that launches each kernel of the presets whose name matches."""
    if arch not in NAMED:
        raise ToolError(f"--arch must be one of {', '.join(NAMED)}")
    if not {*presets} <= {*PRESETS, "all"}:
        raise ToolError(f"--preset must be one of {', '.join(PRESETS)}, all; for others, build a pack")
    gpu = NAMED[arch]
    seen: set[Launched] = set()
    for name in PRESETS if "all" in presets else presets:
        for example in _calls.preset(name, gpu):
            matching = {each for each in _calls.plan(example.call, gpu) if fnmatchcase(each[0].name, pattern)}
            if matching - seen:
                seen |= matching
                yield example.call, gpu


def main(arguments: list[str] | None = None) -> int:
    parser = new_parser(__doc__)
    parser.add_argument("pattern", help="a kernel's name, in which * and ? are wildcards")
    parser.add_argument("--pack", type=Path, help="read this pack, instead of compiling presets or traces")
    parser.add_argument("--summary", action="store_true", help="leave out the SASS")
    options = parser.parse_args(arguments)
    if bool(options.pack) == bool(options.preset or options.trace):
        parser.error("give either --pack, or --preset or --trace")
    with tempfile.TemporaryDirectory() as folder:
        pack, trace = options.pack or Path(folder, "pack"), Path(folder, "trace.json")
        if options.preset and (calls := list(_preset_calls(options.preset, options.pattern, options.arch))):
            TRACE.write(trace, calls=[to_json(*recorded) for recorded in calls])
            options.trace.append(trace)
        if options.trace:
            options.preset = []
            build(pack, options)
        kernels = read_pack(pack, options.pattern) if options.pack or options.trace else []
    if not kernels:
        raise ToolError(f"no kernel's name matches {options.pattern!r}")
    for name, arch, binary in kernels:
        code = instructions(binary)
        print(f"{name} ({arch}): {resources(binary, code.values())}, {len(code)} instructions")
        if not options.summary:
            print(*(f"  {address:05x}  {text}" for address, text in code.items()), sep="\n")
    return 0


if __name__ == "__main__":
    run(main)
