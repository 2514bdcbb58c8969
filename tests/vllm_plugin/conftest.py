import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

# vLLM needs an environment of its own, which `make test-vllm` builds.
collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from vllm_plugin.tiny import save_llama

    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    from vllm_plugin.latent import save_deepseek

    return save_deepseek(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="session")
def deepseek_v2(tmp_path_factory):
    """vLLM takes any V3 that drafts for a layer of MTP. In 0.26, this model also gets its newer model runner."""
    from vllm_plugin.latent import save_deepseek

    return save_deepseek(tmp_path_factory.mktemp("deepseek_v2"), "deepseek_v2", q_lora_rank=None)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from vllm_plugin.tiny import save_bert

    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def started(request):
    """Return the future of each engine that a module's chosen tests name in `engines`, by its description."""
    from vllm_plugin.engines import isolated

    items = [item for item in request.session.items if item.module is request.module]
    engines = {repr(each): each for item in items for each in item.callspec.params["engines"]}
    folders = {model: request.getfixturevalue(model) for _, model, _ in engines.values()}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield {
            key: pool.submit(isolated, function, folders[model], **options)
            for key, (function, model, options) in engines.items()
        }
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def results(started, engines):
    return [started[repr(each)].result() for each in engines]
