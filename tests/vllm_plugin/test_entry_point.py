"""The plug-in is inert until it is chosen."""

import json
import shutil
import subprocess
import sys

import pytest
from vllm_plugin.engines import EngineError, engine, environment, isolated

import _octile_vllm

CONFIGURE = """
import sys
from vllm import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum

EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_model_config()
assert AttentionBackendEnum.CUSTOM.get_path().startswith("octile.")
assert "octile" not in sys.modules
"""


def run(script, *arguments):
    with environment() as env:
        subprocess.run([sys.executable, "-c", script, *arguments], env=env, check=True)


def test_octile_does_not_import_vllm():
    run("import sys, octile.cli, octile.models; assert 'vllm' not in sys.modules")


def test_vllm_does_not_import_octile_even_to_read_a_quantized_checkpoint(llama, tmp_path):
    config = shutil.copytree(llama, tmp_path / "fp8") / "config.json"
    quantization = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantization))
    run(CONFIGURE, config.parent)


def test_another_plug_in_keeps_its_slot():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
    try:
        _octile_vllm.register()
        assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"
    finally:
        AttentionBackendEnum.CUSTOM.clear_override()


def test_a_release_without_the_registry_still_starts(monkeypatch):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    _octile_vllm.register()
    assert not AttentionBackendEnum.CUSTOM.is_overridden()


def start_as(release, folder):
    import vllm

    vllm.__version__ = release
    engine(folder, skip_tokenizer_init=True, max_model_len=64)


def test_another_release_is_refused_by_name(llama):
    with pytest.raises(EngineError, match=r"Octile runs in vLLM 0\.26 and 0\.36, and this is vLLM 0\.30\.1"):
        isolated(start_as, "0.30.1", llama)
