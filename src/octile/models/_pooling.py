"""How a text's token vectors become one, as the files of sentence-transformers say."""

from dataclasses import dataclass

import torch

from octile.models._compressed import check_option
from octile.models._source import Source

_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens")
_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}  # older files have one for each mode


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    normalize: bool = False

    @staticmethod
    def of(source: Source) -> "Pooling":
        """A model without such files gets the mean, as it would there."""
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in source.json("modules.json")}
        for kind in paths:
            check_option("a module in modules.json", kind, ["Transformer", "Pooling", "Normalize"])
        check_option(
            "default_prompt_name", source.json("config_sentence_transformers.json").get("default_prompt_name"), [None]
        )
        if "Pooling" not in paths:
            return Pooling(normalize="Normalize" in paths)
        if not (settings := source.json(file := f"{paths['Pooling']}/config.json")):
            raise ValueError(f"modules.json names a pooling, but there is no {file}")
        flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
        modes = settings.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags]
        mode = modes if isinstance(modes, str) else "+".join(modes)
        check_option("the pooling mode", mode, _MODES)
        return Pooling(mode, "Normalize" in paths)

    def __call__(self, hidden: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        """From `[tokens, width]` to `[texts, width]`, in fp32."""
        if self.mode == "cls":
            pooled = hidden[starts[:-1]].float()
        else:
            reduction = "max" if self.mode == "max" else "mean"
            pooled = torch.segment_reduce(hidden.float(), reduction, offsets=starts.long(), unsafe=True)
            if self.mode == "mean_sqrt_len_tokens":
                pooled *= starts.diff().sqrt()[:, None]
        return torch.nn.functional.normalize(pooled) if self.normalize else pooled
