"""The front ends' scripts, docstrings and pages run."""

import doctest
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", ["from_flash_attn", "from_sdpa"])
def test_script_agrees_with_what_it_replaces(name):
    assert run_example(name)["difference"] < 5e-3


def skip_without_the_hub():
    hub = pytest.importorskip("huggingface_hub")
    try:  # one request, where loading the model would retry for a long time
        hub.get_hf_file_metadata(hub.hf_hub_url("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"), timeout=5)
    except Exception as error:
        pytest.skip(f"cannot reach the Hugging Face hub: {error}")


def test_smollm2_generates_eager_attentions_text():
    skip_without_the_hub()
    names = run_example("in_transformers")
    model = names["model"]
    assert model.config._attn_implementation == "octile"
    model.set_attn_implementation("eager")
    assert torch.equal(names["tokens"], model.generate(**names["prompts"], max_new_tokens=10, do_sample=False))
    assert "Paris" in names["tokenizer"].decode(names["tokens"][0])


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_interface", "bert_padding", "sdpa", "transformers"])
def test_docstrings_and_page_run(name):
    if name == "transformers":
        pytest.importorskip(name)
        skip_without_the_hub()
    module = import_module(f"octile.compat.{name}")
    for function in module.__all__:
        (examples,) = doctest.DocTestFinder().find(getattr(module, function), function, globs={"torch": torch})
        examples.globs.update(vars(module))
        failed, tried = doctest.DocTestRunner().run(examples)
        assert (failed, tried > 0) == (0, True)
    if name not in ("flash_attn_interface", "bert_padding"):  # flash-attn's page covers them
        page = (ROOT / "docs" / "from" / f"{name.replace('_', '-')}.md").read_text(encoding="utf-8")
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
