"""vLLM's engines for tests, on the GPU if there is one. Each needs a process of its own, which `isolated` gives it."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import tomllib
from support.machine import HAS_GPU

HERE = Path(__file__).parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_SECONDS = 300 if HAS_GPU else 1200  # after which an engine is taken to hang
_LOCAL = {  # nothing is reported, and nothing listens beyond loopback
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_WITHOUT_GPU = {
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM takes Triton to be broken
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
_SMALL = {
    "attention_backend": "CUSTOM",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "block_size": 16,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.02,
}


class EngineError(Exception):
    """The function that was given to `isolated` raised. The message is its traceback."""


@contextmanager
def environment(**variables):
    """Yield the variables of a process in which vLLM finds the entry points of pyproject.toml, installed or not."""
    groups = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]["entry-points"]
    with tempfile.TemporaryDirectory() as site:
        (record := Path(site, "octile-0.dist-info")).mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: octile\nVersion: 0\n")
        lines = [f"[{group}]\n{name} = {target}\n" for group in groups for name, target in groups[group].items()]
        (record / "entry_points.txt").write_text("".join(lines))
        paths = [site, *([] if HAS_GPU else [HERE / "no_gpu"]), HERE, HERE.parent, HERE.parents[1] / "src"]
        paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        ours = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        ours |= {"VLLM_CACHE_ROOT": site} if HAS_GPU else _WITHOUT_GPU  # engines that compile together share no files
        yield os.environ | _LOCAL | ours | variables


def isolated(function, *args, variables=None, **keywords):
    """Call a module's top-level function in a new process, and return its result or raise `EngineError`."""
    with tempfile.TemporaryDirectory() as folder, environment(**variables or {}) as env:
        (job := Path(folder, "job")).write_bytes(pickle.dumps((function, args, keywords)))
        subprocess.run([sys.executable, "-m", __name__, job], env=env, check=True, timeout=_MOST_SECONDS)
        result, failure = pickle.loads(job.read_bytes())
    if failure:
        raise EngineError(failure)
    return result


def engine(model, **options):
    """Return a small `vllm.LLM` on Octile's attention. Call this inside `isolated`."""
    from vllm import LLM

    on_cpu = {} if HAS_GPU else {"dtype": "float32", "enforce_eager": True}
    return LLM(str(model), **_SMALL | on_cpu | options)


def downloaded(name):
    """Return the folder of a model from the hub."""
    from transformers.utils import cached_file

    files = "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    (folder,) = {Path(cached_file(name, file)).parent for file in files}
    return folder


def _do(job):
    try:
        function, args, keywords = pickle.loads(job.read_bytes())
        outcome = function(*args, **keywords), None
    except Exception:
        outcome = None, traceback.format_exc()
    job.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _do(Path(sys.argv[1]))
    if HAS_GPU:  # tearing down NCCL and the graphs would only add to the wait
        os._exit(0)
