"""A model's files, from a folder or the Hugging Face hub, and a folder that is written whole or not at all."""

import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from octile.models._compressed import check_description, check_option
from octile.models._numbers import check_numbers

# Everything but the weights. A saved model gets a copy of each.
_SMALL_FILES = (
    *("config.json", "generation_config.json", "LICENSE*"),
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*"),
    *("modules.json", "*sentence_*.json", "*Pooling/config.json"),
)
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextmanager
def loading(name: str) -> Iterator[None]:
    """The hub, transformers, safetensors and tokenizers each raise their own kinds of error."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        place = "folder" if Path(name).is_dir() else "hub (there is no folder of that name)"
        raise ValueError(f"cannot load the model {name} from the {place}: {error}") from error


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer  # an optional dependency, and slow to import

    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of no files
            raise ValueError("it has no tokenizer files")
    return tokenizer


class Source:
    """The small files are read at once, so that a model is refused before its weights are fetched."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        with loading(self.name):
            self.folder = self._fetch(_SMALL_FILES)
            paths = (path for pattern in _SMALL_FILES for path in self.folder.glob(pattern) if path.is_file())
            self.files = {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}
            if "config.json" not in self.files:
                raise ValueError("it has no config.json")
            self.settings: dict[str, Any] = self.json("config.json")
            self.model_type = self.settings.get("model_type")
            self.quantization: dict[str, Any] = self.settings.get("quantization_config") or {}

    def check(self, model_types: Collection[str]) -> None:
        """Refuse another architecture, a number out of range, or a kind of quantization that we cannot run."""
        with loading(self.name):
            check_option("model_type", self.model_type, model_types)
            check_numbers(self.settings)
            if self.quantization:
                check_description(self.quantization)

    def json(self, file: str) -> Any:
        """The content of a small file, or an empty dict if there is none."""
        try:
            return json.loads(self.files.get(file, b"{}"))
        except ValueError as error:
            raise ValueError(f"{file} is not JSON: {error}") from error

    @cached_property
    def config(self) -> Any:
        """transformers' reading of config.json, with its defaults filled in."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def read_tensors(self) -> dict[str, torch.Tensor]:
        from safetensors.torch import load_file

        folder = self._fetch([_WEIGHTS, _INDEX, "model-*.safetensors"])
        if (folder / _WEIGHTS).exists():
            shards = {_WEIGHTS}
        elif (folder / _INDEX).exists():
            shards = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        else:
            raise ValueError(f"it has no {_WEIGHTS}, and Octile reads weights only as safetensors")
        return {_modern(name): tensor for shard in sorted(shards) for name, tensor in load_file(folder / shard).items()}

    def _fetch(self, patterns: Collection[str]) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)

        from huggingface_hub import snapshot_download

        return Path(snapshot_download(self.name, allow_patterns=list(patterns)))


def _modern(name: str) -> str:
    """The first BERT checkpoints have TensorFlow's names for a norm's parameters."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


@contextmanager
def _draft_beside(folder: Path) -> Iterator[Path]:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{folder} already exists; name a new folder or an empty one")
        with tempfile.TemporaryDirectory(prefix=".octile-", dir=folder.resolve().parent) as scratch:
            yield Path(scratch, "draft")
    except OSError as error:
        raise ValueError(f"cannot write {folder}: {error.strerror or error}") from error


def check_new_folder(folder: Path) -> None:
    """Raise ValueError if `write_folder` would refuse `folder`."""
    with _draft_beside(folder):
        pass


def write_folder(folder: Path, files: Mapping[str, bytes], tensors: dict[str, torch.Tensor]) -> None:
    """The folder appears whole or not at all."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with _draft_beside(folder) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        try:
            save_file(tensors, draft / _WEIGHTS, metadata={"format": "pt"})
        except SafetensorError as error:  # a full disk, for one
            raise OSError(str(error)) from error
        (draft / _WEIGHTS).chmod((draft / "config.json").stat().st_mode)  # safetensors makes its files private
        draft.replace(folder.resolve())
