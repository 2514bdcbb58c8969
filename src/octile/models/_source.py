"""A model's files, from a folder or the Hugging Face hub, and a folder that is written whole or not at all."""

import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from octile.checkpoints.description import check_description
from octile.checkpoints.scheme import check_option
from octile.models._numbers import check_counts, check_numbers
from octile.runtime.files import MOST_JSON_BYTES, read_whole

_WEIGHTS, _INDEX, _GENERATION = "model.safetensors", "model.safetensors.index.json", "generation_config.json"
# A saved model gets a copy of these, and of each file that was read by name.
_COPIED_FILES = (
    *(_GENERATION, "LICENSE*", "*sentence_*.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)
_FILE_SYSTEMS_OWN = "lost+found"  # which an empty mount point may hold
_LICENSES = ("LICENSE", "LICENSE.md", "LICENSE.txt")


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


def load_tokenizer(name: str, commit: str | None = None) -> Any:
    from transformers import AutoTokenizer  # an optional dependency, and slow to import

    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=commit, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of no files
            raise ValueError("it has no tokenizer files")
    return tokenizer


class Source:
    """Files are fetched one by one and by name, as transformers does, because a hub's mirror may have no listing.

    The weights come last, so that a model is refused before they are fetched.

    Attributes:
        commit: Of a model on the hub. Every file comes from the commit that config.json came from.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.commit: str | None = None
        self._is_local = Path(self.name).is_dir()
        self._files: dict[str, bytes] = {}
        with loading(self.name):
            self._folder = self._required("config.json").parent
            self.commit = None if self._is_local else self._folder.name
            self.settings: dict[str, Any] = self.json("config.json")
            self.model_type = self.settings.get("model_type")
            parts = (
                self.settings,
                self.settings.get("text_config") or {},
            )  # a multimodal model may describe it in either
            self.quantization: dict[str, Any] = next(filter(None, (x.get("quantization_config") for x in parts)), {})

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> "Source":
        """A source passes for its model's name, so whoever has looked a model up need not have that done again."""
        return name if isinstance(name, Source) else cls(name)

    def __fspath__(self) -> str:
        return self.name

    def check(self, model_types: Collection[str]) -> None:
        """Refuse another architecture, a number out of range, or a kind of quantization that we cannot run."""
        with loading(self.name):
            check_option("model_type", self.model_type, model_types)
            check_numbers(self.settings)
        self.check_quantization()

    def check_quantization(self) -> None:
        if self.quantization:
            with loading(self.name):
                check_description(self.quantization, self.model_type)

    def check_sizes(self) -> None:
        """Refuse a file past the limit, of those that transformers would read whole."""
        with loading(self.name):
            for path in filter(None, map(self._fetch, (_GENERATION, _INDEX))):
                read_whole(path, MOST_JSON_BYTES)

    def json(self, file: str) -> Any:
        """The content of a small file, or an empty dict if there is none."""
        if (path := self._fetch(file)) is None:
            return {}
        self._files[file] = read_whole(path, MOST_JSON_BYTES)
        try:
            return json.loads(self._files[file])
        except ValueError as error:
            raise ValueError(f"{file} is not JSON: {error}") from error

    def small_files(self) -> dict[str, bytes]:
        """All that a saved model needs but its weights. Load the tokenizer first, since that fetches its files."""
        for file in _LICENSES:
            self._fetch(file)
        paths = (path for pattern in _COPIED_FILES for path in self._folder.glob(pattern) if path.is_file())
        return {path.relative_to(self._folder).as_posix(): path.read_bytes() for path in paths} | self._files

    @cached_property
    def config(self) -> Any:
        """transformers' reading of config.json, with its defaults filled in."""
        from transformers import AutoConfig

        check_counts(self.settings)
        return AutoConfig.from_pretrained(self._folder, trust_remote_code=False)

    def read_tensors(self) -> dict[str, torch.Tensor]:
        if self._fetch(_WEIGHTS):
            shards = {_WEIGHTS}
        elif index := self._fetch(_INDEX):
            shards = set(json.loads(read_whole(index, MOST_JSON_BYTES))["weight_map"].values())
        else:
            raise ValueError(f"it has no {_WEIGHTS}, and Octile reads weights only as safetensors")
        tensors = mapped_tensors(map(self._required, sorted(shards)))
        return {_modern(name): tensor for name, tensor in tensors.items()}

    def _required(self, file: str) -> Path:
        if (path := self._fetch(file)) is None:
            raise ValueError(f"it has no {file}")
        return path

    def _fetch(self, file: str) -> Path | None:
        """Return where a file lies on this machine, or None if the model has no such file."""
        if Path(file).anchor or ".." in Path(file).parts:
            raise ValueError(f"it names the file {file}, which is outside its folder")
        if not self._is_local:
            return _download(self.name, file, self.commit)
        return path if (path := Path(self.name, file)).is_file() else None


def mapped_tensors(paths: Iterable[str | Path]) -> dict[str, torch.Tensor]:
    """Return the tensors of safetensors files. They are views of the files, and take no memory of their own."""
    from safetensors.torch import load_file

    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def _download(name: str, file: str, commit: str | None) -> Path | None:
    """A failed request raises. Taken for an absent file, it would silently change how a model pools or stops."""
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, is_offline_mode, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

    if commit is not None and try_to_load_from_cache(name, file, revision=commit) is _CACHED_NO_EXIST:
        return None
    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:  # also for a mirror's 404, which lacks the hub's own error code
        cause = error.__cause__
        is_absent = is_offline_mode() or (isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404)
        if is_absent and commit is not None:
            return None
        raise ValueError(f"cannot fetch {file}: {cause or error}") from error


def _modern(name: str) -> str:
    """The first BERT checkpoints have TensorFlow's names for a norm's parameters."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _check_unused(folder: Path, scratch: str = "") -> None:
    if not folder.is_dir() or set(os.listdir(folder)) - {_FILE_SYSTEMS_OWN, scratch}:
        raise ValueError(f"{folder} already exists; name a new folder or an empty one")


@contextmanager
def _scratch_for(folder: Path) -> Iterator[Path]:
    """A hidden folder from which files can be renamed: inside `folder`, or beside it if it does not exist."""
    try:
        try:
            folder.stat()
        except FileNotFoundError:
            place = folder.resolve().parent
        else:
            _check_unused(place := folder)
        with tempfile.TemporaryDirectory(prefix=".octile-", dir=place) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise ValueError(f"cannot write {folder}: {error.strerror or error}") from error


def check_new_folder(folder: Path) -> None:
    """Raise ValueError if `write_folder` would refuse `folder`."""
    with _scratch_for(folder):
        pass


def write_folder(folder: Path, files: Mapping[str, bytes], tensors: dict[str, torch.Tensor]) -> None:
    """Write all the files or none. An existing folder is filled, since it may be a mount point or a shell's own."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with _scratch_for(folder) as scratch:
        draft = scratch / "draft"
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        try:
            save_file(tensors, draft / _WEIGHTS, metadata={"format": "pt"})
        except SafetensorError as error:  # a full disk, for one
            raise OSError(str(error)) from error
        (draft / _WEIGHTS).chmod((draft / "config.json").stat().st_mode)  # safetensors makes its files private
        if folder.exists():
            _check_unused(folder, scratch.name)  # another process may have written to it meanwhile
            _move_contents(draft, folder)
        else:
            draft.rename(folder.resolve())


def _move_contents(draft: Path, folder: Path) -> None:
    """config.json comes last, so that no reader takes a folder that is half filled for a model."""
    names = sorted(os.listdir(draft), key="config.json".__eq__)
    try:
        for name in names:
            (draft / name).rename(folder / name)
    except BaseException:
        for name in reversed(names):
            with suppress(FileNotFoundError):
                (folder / name).rename(draft / name)
        raise
