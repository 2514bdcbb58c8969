"""compute-sanitizer finds no fault in any kernel family, with good indices or with bad."""

import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from stress.launches import FAMILIES
from support.machine import GPU_BACKENDS

import octile

SANITIZER = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
OUR_KERNELS = "^[a-z][a-z0-9_]*_kernel$"  # PyTorch's and cuBLAS's names are mangled, or end otherwise
FOUND_ERRORS = 86
WITH_MAILBOXES = "attention_kernel", "backward_kernel", "gemm_kernel", "grouped_gemm_kernel"
HAND_OVERS = set(product(WITH_MAILBOXES, ("kernel.py", "mailbox.py")))
HAND_OVERS |= set(product(("latent_decode_kernel", "latent_prefill_kernel"), ("kernel.py",)))
TIMEOUT = 180  # seconds, which include compiling
FIRST_PORT, PORTS_EACH = 49_152, 10

pytestmark = pytest.mark.gpu


def command(tool, *module):
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return [
        *(SANITIZER, f"--tool={tool}", f"--kernel-name=regex={OUR_KERNELS}", f"--error-exitcode={FOUND_ERRORS}"),
        *("--target-processes=application-only", f"--launch-timeout={TIMEOUT}", "--show-backtrace=device"),
        *(f"--port={FIRST_PORT + worker * PORTS_EACH}", "--print-limit=0"),
        *(("--padding=1024", "--report-api-errors=no") if tool == "memcheck" else ()),
        *(sys.executable, "-m", *module),
    ]


def sanitize(tool, *module):
    """The exit status and the report."""
    assert SANITIZER, "compute-sanitizer, from the CUDA toolkit, must be on PATH"
    paths = Path(__file__).parents[1], Path(octile.__file__).parents[1], *sys.path
    # PyTorch's cache would hide a tensor's end inside a larger allocation.
    settings = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OCTILE_CHECK": "0"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command(tool, *module), env=environment, start_new_session=True, **output) as process:
        try:
            report, _ = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the program under it, which holds the GPU
            report = f"{process.communicate()[0]}\nstopped after {TIMEOUT} s"
    return process.returncode, report


def only_hand_overs_race(report):
    """Whether each racing write is one of those that docs/testing.md explains."""
    from octile.kernels.sm90.gather import start_scales

    lines, first = inspect.getsourcelines(start_scales.fn)
    scales = {("attention_kernel", "gather.py", str(first + line)) for line in range(len(lines))}
    writes = set(re.findall(r"Write access at (\w+)\S* in ([\w.]+):(\d+)", report))
    overwrites_a_reduction = re.search(r"Read access at \S+ in standard\.py", report)
    return bool(writes) and {write[:2] for write in writes - scales} <= HAND_OVERS and not overwrites_a_reduction


def test_memcheck_reports_a_stray_read():
    _, report = sanitize("memcheck", "stress.stray")
    assert "Invalid __global__ read" in report, report
    assert "stray_kernel" in report, report


@pytest.mark.parametrize("family", [name for name in FAMILIES if name.endswith(GPU_BACKENDS)])
@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_family(tool, family):
    status, report = sanitize(tool, "stress.launches", family)
    excused = tool == "racecheck" and status == FOUND_ERRORS and only_hand_overs_race(report)
    if (status and not excused) or f"launched {family}" not in report:
        pytest.fail(f"{tool} ended with status {status}:\n{report[:100_000]}", pytrace=False)
