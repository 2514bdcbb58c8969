"""Triton's passes, from its front end's IR to machine code, in this process or in a child.

Triton 3.6 keeps its fp8 conversions in a static table, which the first architecture to need one fills for the whole
process. Another architecture would then get instructions that it lacks, or slower ones. The child runs this file as a
script, so the file imports nothing of Octile's or PyTorch's.
"""

import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

_METADATA = "name", "num_warps", "shared", "tensordesc_meta", "global_scratch_size", "profile_scratch_size"
_with_marks_applied = runpy.run_path(str(Path(__file__).with_name("ptx.py")))["with_marks_applied"]
_table_arch: int | None = None  # the architecture whose conversions this process has put in the table


class Lowered(NamedTuple):
    code: bytes
    ptx: str | None  # None on AMD
    metadata: dict[str, Any]


class Passes:
    """The passes for one kernel. Only one thread may make or run any of these in this process at a time."""

    def __init__(self, target: GPUTarget, options: dict[str, Any], language: Any) -> None:
        self._arguments = target, options, language
        self.backend = make_backend(target)
        self.options = self.backend.parse_options(dict(options))
        self.context = ir.context()
        ir.load_dialects(self.context)
        self.backend.load_dialects(self.context)

    def lower(self, module: Any, shares_process: bool) -> Lowered:
        """`shares_process` says that other code may compile for another architecture here, and so use the table."""
        global _table_arch
        target = self._arguments[0]
        if target.backend == "cuda" and ("f8E" in (text := str(module)) or "tt.fp_to_fp" in text):
            if shares_process or _table_arch not in (None, target.arch):
                return self.lower_in_child(text)
            _table_arch = target.arch
        return self._lower_here(module)

    def _lower_here(self, code: Any) -> Lowered:
        target, _, language = self._arguments
        stages: dict[str, Any] = {}
        self.backend.add_stages(stages, self.options, language)
        metadata, results = {"target": target, **vars(self.options)}, {}
        with triton.knobs.nvidia.scope():
            if target.arch == 90:  # Triton 3.9 would take CUDA 13's, which adds 50 moves to attention's main loop
                triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
            for stage, lower in stages.items():
                code = lower(code, metadata)
                results[stage] = code = _with_marks_applied(code) if stage == "ptx" else code
        return Lowered(bytes(code), results.get("ptx"), {name: metadata.get(name) for name in _METADATA})

    def lower_in_child(self, text: str) -> Lowered:
        """Lower a module from its text. This touches none of Triton's state, so any number of threads may call it."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "module").write_text(text, encoding="utf-8")
            Path(folder, "arguments").write_bytes(pickle.dumps(self._arguments))
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            child = subprocess.run([sys.executable, __file__, folder], env=environment, capture_output=True)
            if child.returncode:
                cause = child.stderr.decode(errors="replace")
                raise RuntimeError(f"Triton's passes failed in a child process, status {child.returncode}:\n{cause}")
            return Lowered(*pickle.loads(Path(folder, "lowered").read_bytes()))


def _run_as_child(folder: Path) -> None:
    passes = Passes(*pickle.loads((folder / "arguments").read_bytes()))
    module = ir.parse_mlir_module(str(folder / "module"), passes.context)
    module.context = passes.context
    (folder / "lowered").write_bytes(pickle.dumps(tuple(passes._lower_here(module))))


if __name__ == "__main__":
    _run_as_child(Path(sys.argv[1]))
