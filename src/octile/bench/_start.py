"""How long a new process with a pack, empty caches and no C compiler takes to make its first call."""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from octile.bench import _first_call


def time_start(pack: Path, call: str) -> dict[str, float] | None:
    """Return the seconds that each step took, or None if the pack lacks the call's kernels."""
    with tempfile.TemporaryDirectory() as empty:
        places = dict.fromkeys(("OCTILE_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "PATH"), empty)
        environment = os.environ | places | {"OCTILE_KERNELS": "", "CC": os.path.join(empty, "cc")}
        command = sys.executable, "-c", inspect.getsource(_first_call), str(pack), call
        child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if child.returncode:
            raise RuntimeError(f"the new process failed:\n{child.stderr}")
        if compiled := [
            file.name for pattern in ("*.kernel", "*.cubin", "*.so") for file in Path(empty).rglob(pattern)
        ]:
            raise RuntimeError(f"the new process compiled {', '.join(compiled)}")
    sys.stderr.write(child.stderr)  # its warnings say why a kernel was missed
    seconds: dict[str, float] | None = json.loads(child.stdout.splitlines()[-1])
    return seconds
