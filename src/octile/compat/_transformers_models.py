"""What a model's own Python module tells about its layers: whether Octile can replace them, and what they take."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel


@functools.cache
def check_models_at_load() -> None:
    """Make a model whose attention cannot be replaced load with eager attention, and warn.

    transformers lets every model take a registered name, and has no hook to decline one. Left alone, such a model
    raises `KeyError`, or runs its own attention unannounced.
    """
    choose: Callable[..., str] = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen != "octile" or not _bypasses_interface(type(model)):
            return chosen
        warnings.warn(
            f"{type(model).__name__} has attention layers that bypass transformers' attention interface, so "
            'attn_implementation="octile" cannot replace them; it runs "eager"',
            stacklevel=2,
        )
        return "eager"

    PreTrainedModel.get_correct_attn_implementation = checked


@functools.cache
def check_experts_at_load() -> None:
    """Make a model warn if it is asked for Octile's experts, and has experts that no implementation reaches."""
    finish: Callable[..., None] = PreTrainedModel.post_init

    @functools.wraps(finish)
    def checked(model: Any, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        if model.config._experts_implementation != "octile":
            return
        experts = (layer for name, layer in model.named_modules() if name.rpartition(".")[2] == "experts")
        if kinds := sorted({type(layer).__name__ for layer in experts if not hasattr(layer, "_apply_gate")}):
            warnings.warn(
                f"{type(model).__name__} has experts that bypass transformers' experts interface, so "
                f'experts_implementation="octile" cannot replace them: {", ".join(kinds)}',
                stacklevel=2,
            )

    PreTrainedModel.post_init = checked


def _bypasses_interface(model_class: type) -> bool:
    """Whether the model picks its attention class from a closed table, or defines one and never uses the interface."""
    bases = [base for base in model_class.__mro__ if base not in PreTrainedModel.__mro__]
    sources = {sys.modules[base.__module__] for base in bases if base.__module__ in sys.modules}
    members = [(source, name, value) for source in sources for name, value in vars(source).items()]
    if any(name.endswith("ATTENTION_CLASSES") and "octile" not in value for _, name, value in members):
        return True
    if any(type(value) is AttentionInterface or value is AttentionInterface for _, _, value in members):
        return False
    return any("Attention" in name and _is_own_layer(value, source) for source, name, value in members)


def _is_own_layer(value: Any, source: ModuleType) -> bool:
    return inspect.isclass(value) and value.__module__ == source.__name__ and value.__bases__ == (torch.nn.Module,)


@torch.compiler.assume_constant_result
def conventions(source: str) -> tuple[tuple[str, ...], bool]:
    """Return two facts about the attention layers of the Python module that is named `source`.

    The first is the keywords that their eager attention takes, any of which may change the result. The second is
    whether their `is_causal` attribute can be trusted: eager attention never reads it, so it may be wrong in a model
    that has no other back end.
    """
    return _conventions(source)


@functools.cache  # Dynamo would trace through a cache that it met first
def _conventions(source: str) -> tuple[tuple[str, ...], bool]:
    members = vars(sys.modules[source]) if source in sys.modules else {}
    functions = [value for name, value in members.items() if name.endswith("eager_attention_forward")]
    # The first five are the module, Q, K, V and the mask, under any names.
    keywords = tuple(name for function in functions for name in list(inspect.signature(function).parameters)[5:])
    models = [each for each in members.values() if inspect.isclass(each) and PreTrainedModel in each.__mro__[1:]]
    flags = ("_supports_sdpa", "_supports_flash_attn", "_supports_attention_backend")
    return keywords, not models or any(getattr(model, flag, False) for model in models for flag in flags)
