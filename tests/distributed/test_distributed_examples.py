"""The examples run: in the docstrings, in the manual and under torchrun."""

import doctest
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import torch
from support.ranks import LOOPBACK, PATIENCE, on_groups

import octile.distributed

ROOT = Path(__file__).parents[2]


@on_groups("4 ranks")
def test_docstrings(group):
    names = {"torch": torch, **vars(octile), **vars(octile.distributed)}
    for name in octile.distributed.__all__:
        runner = doctest.DocTestRunner()
        for example in doctest.DocTestFinder().find(names[name], name, globs=names):
            runner.run(example)
        assert (runner.tries > 0, runner.failures) == (True, 0), name


@on_groups("4 ranks")
def test_manual_page(group):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_script_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = *torchrun, "--nproc-per-node=2", ROOT / "examples" / "long_context.py"
    result = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert result.returncode == 0, result.stderr
    differences = re.findall(r"within (\S+) of one device", result.stdout)
    assert len(differences) == 4
    assert max(map(float, differences)) < 0.05
