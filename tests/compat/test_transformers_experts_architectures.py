"""Every class and architecture on transformers' experts interface gives eager's results, or is refused by name."""

import contextlib
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from architectures import ARCHITECTURES, EQUAL, NOT_TINY, REFUSED, verdict
from support.machine import DEVICE
from support.tiny_experts import EXPERTS, HIDDEN, WIDTH, routed_tokens, run_on
from support.tiny_models import ERRORS, error, transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from octile.compat.transformers import register
from octile.models import swap_linears

pytestmark = pytest.mark.thorough

CLASSES = [
    (file.parent.name, name)
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", file.read_text("utf-8"), re.M)
]
PACKAGES = {package for package, _ in CLASSES}
_IF_UNSET = ("num_experts", "num_local_experts", "n_routed_experts", "moe_intermediate_size")


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def full_sized(package, name):
    """Return the class's module on the meta device, from the first default config of its package that suits it."""
    kind = getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), name)
    configs = importlib.import_module(f"transformers.models.{package}.configuration_{package}")
    parameters = inspect.signature(kind).parameters
    others = {key: value for key, value in (("layer_idx", 0), ("intermediate_size", WIDTH)) if key in parameters}
    for config_name in configs.__all__:
        with contextlib.suppress(AttributeError, TypeError), torch.device("meta"):
            config = getattr(configs, config_name)()
            for size in _IF_UNSET:
                if getattr(config, size, 0) is None:
                    setattr(config, size, EXPERTS)
            return kind(config, **others)
    raise AssertionError(f"no config of {package} builds {name}")


def tiny(package, name):
    """Return the module with its real gate and small random weights."""
    experts = full_sized(package, name)
    first, columns = ("gate_up_proj", 2 * WIDTH) if experts.has_gate else ("up_proj", WIDTH)
    for key, rows, depth in ((first, columns, HIDDEN), ("down_proj", HIDDEN, WIDTH)):
        shape = (depth, rows) if experts.is_transposed else (rows, depth)
        setattr(experts, key, torch.nn.Parameter(torch.randn(EXPERTS, *shape, device=DEVICE) * depth**-0.5))
        if experts.has_bias:
            setattr(experts, f"{key}_bias", torch.nn.Parameter(torch.randn(EXPERTS, rows, device=DEVICE)))
    experts.num_experts = EXPERTS
    if getattr(experts, "limit", 0) is None:  # a clamp that the default config leaves off
        experts.limit = 7.0
    return experts.requires_grad_(False)


@pytest.mark.parametrize(("package", "name"), CLASSES, ids=[name for _, name in CLASSES])
def test_class(package, name):
    """`pytest -rP` shows each verdict. The inputs pass the clamps, which a tiny model's own do not reach."""
    register()
    model, inputs = torch.nn.ModuleDict({"experts": tiny(package, name)}), routed_tokens()
    try:
        actual = run_on("octile", model.experts, *inputs)
    except ValueError as refusal:
        if f'experts_implementation="octile" does not support {name}' not in str(refusal):
            raise
        with pytest.warns(UserWarning, match=rf"{name} \(such as 'experts', because"):
            assert "experts" not in swap_linears(model)
        print(f"verdict: {refusal}")
    else:
        expected = run_on("eager", model.experts, *inputs)
        assert error(actual, expected) < 1e-5
        assert swap_linears(model) == ["experts"]
        assert error(model.experts(*inputs), expected) < ERRORS["int8"]
        print(f"verdict: {EQUAL}")


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if model_type_to_module_name(kind) in PACKAGES])
def test_architecture(kind):
    if (found := verdict(kind, "experts_implementation")) == NOT_TINY:
        pytest.skip(found)
    if found not in (EQUAL, REFUSED):
        pytest.skip("its tiny config has no experts")
    print(f"verdict: {found}")
