"""A built wheel and a git URL each install outside the checkout, and run there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip")
SMOKE_TEST = """
import octile, torch
q = torch.ones(1, 4, 2, 32)
assert torch.equal(octile.attention(q, q, q), q)
print(octile.__file__)
"""
VLLM_PLUG_IN = """
from importlib.metadata import distribution
(entry,) = distribution("octile").entry_points.select(group="vllm.general_plugins")
print(entry.load().__code__.co_filename)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def sources(package):
    return {path.relative_to(package) for pattern in ("*.py", "py.typed") for path in package.rglob(pattern)}


def install_and_run(requirement, folder):
    """Install Octile alone, beside this environment's torch, and return the package's folder."""
    site = folder / "site"
    run(*PIP, "install", "--no-deps", "--no-compile", "--target", site, requirement)
    outside = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert Path(run(sys.executable, "-c", SMOKE_TEST, **outside).strip()).is_relative_to(site)
    assert run(sys.executable, "-c", VLLM_PLUG_IN, **outside).strip() == str(site / "_octile_vllm.py")
    assert "bench" in run(site / "bin" / "octile", "--help", **outside)
    return site / "octile"


@pytest.fixture(scope="module", autouse=True)
def _package_index(tmp_path_factory):
    download = ("download", "setuptools", "--retries=0", "--timeout=5", "--dest", tmp_path_factory.mktemp("index"))
    if subprocess.run([*PIP, *download], capture_output=True).returncode:
        pytest.skip("pip cannot fetch the build back end")


def test_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # by way of the sdist, so that is tested too
    (wheel,) = tmp_path.glob("octile-*.whl")
    assert sources(install_and_run(wheel, tmp_path)) == sources(ROOT / "src" / "octile")


@pytest.mark.thorough
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_git_url(tmp_path):
    assert (install_and_run(f"git+{ROOT.as_uri()}", tmp_path) / "py.typed").exists()
