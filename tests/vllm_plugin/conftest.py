from importlib.util import find_spec

import pytest

# vLLM needs an environment of its own, which `make test-vllm` builds.
collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from vllm_plugin.tiny import save_llama

    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from vllm_plugin.tiny import save_bert

    return save_bert(tmp_path_factory.mktemp("bert"))
