"""How a text's token vectors become one, as the files of sentence-transformers say."""

from dataclasses import dataclass

import torch

from octile.checkpoints.scheme import check_option
from octile.models._numbers import check_whole
from octile.models._source import Source
from octile.operands.checks import INT64_MAX

_MODULES = ["Transformer", "Pooling", "Normalize"]
_MODES = ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens")
_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}  # older files have one for each mode


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    normalize: bool = False
    truncate_dim: int | None = None

    @staticmethod
    def of(source: Source) -> "Pooling":
        """A model without such files gets the mean, as it would there."""
        paths = _module_paths(source)
        settings = source.json("config_sentence_transformers.json")
        check_option("default_prompt_name", settings.get("default_prompt_name"), [None])
        if (truncate_dim := settings.get("truncate_dim")) is not None:
            check_whole("truncate_dim", truncate_dim, 1, INT64_MAX)
        if "Normalize" in paths:
            for key, value in source.json(f"{paths['Normalize']}/config.json").items():
                if key in ("module_input_name", "module_output_name"):
                    check_option(f"Normalize's {key}", value, ["sentence_embedding", None])
        mode = _mode(source, f"{paths['Pooling']}/config.json") if "Pooling" in paths else "mean"
        return Pooling(mode, "Normalize" in paths, truncate_dim)

    def width(self, token_width: int) -> int:
        return min(token_width, self.truncate_dim or token_width)

    def __call__(self, hidden: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """From `[tokens, width]` to `[texts, width]`, in fp32."""
        if self.mode in ("cls", "lasttoken"):
            pooled = hidden[starts[:-1] if self.mode == "cls" else starts[1:] - 1].float()
        else:
            reduction = "max" if self.mode == "max" else "mean"
            pooled = torch.segment_reduce(hidden.float(), reduction, offsets=starts.long(), unsafe=True)
            if self.mode == "mean_sqrt_len_tokens":
                pooled *= starts.diff().sqrt()[:, None]
        if self.normalize:
            pooled = torch.nn.functional.normalize(pooled)
        return pooled[:, : self.truncate_dim]  # after normalizing, as sentence-transformers does


def has_pooling(source: Source) -> bool:
    """Whether the model is an embedder of sentence-transformers."""
    return any(module["type"].endswith(".Pooling") for module in source.json("modules.json"))


def _module_paths(source: Source) -> dict[str, str]:
    """Return the folder of each kind of module."""
    modules = source.json("modules.json")
    kinds = [
        name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
        for name in (module["type"] for module in modules)
    ]
    for kind in kinds:
        check_option("a module in modules.json", kind, _MODULES)
    if kinds != [kind for kind in _MODULES if kind in kinds]:
        raise ValueError(f"modules.json has {', '.join(kinds)}, and Octile runs only {', '.join(_MODULES)}, in order")
    paths = {kind: module["path"] for kind, module in zip(kinds, modules, strict=True)}
    check_option("the Transformer's path in modules.json", paths.get("Transformer", ""), ["", "."])
    return paths


def _mode(source: Source, file: str) -> str:
    if not (settings := source.json(file)):
        raise ValueError(f"modules.json names a pooling, but there is no {file}")
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    modes = settings.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    check_option("the pooling mode", mode, _MODES)
    return mode
