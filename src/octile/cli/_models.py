"""What the commands that run a transformers model share: the optional import, loading, and the device."""

from pathlib import Path
from typing import Any, NoReturn

import torch

from octile.cli._terminal import fail


def default_device() -> torch.device:
    """Return the GPU if there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def fail_without_extra(error: ImportError) -> NoReturn:
    fail(f"this command needs Octile's `transformers` extra: pip install 'transformers>=5.17' ({error})")


def import_transformers() -> Any:
    """Import it late: it is optional, and takes seconds that the other commands should not pay."""
    try:
        import transformers

        from octile.compat.transformers import register
    except ImportError as error:
        fail_without_extra(error)
    register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Load a model, its configuration or its tokenizer, from the hub or a folder."""
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, safetensors and tokenizers each raise their own kinds
        source = "folder" if Path(name).is_dir() else "hub (there is no folder of that name)"
        fail(f"cannot load the model {name} from the {source}: {error}")


def load_tokenizer(name: str) -> Any:
    tokenizer = load_pretrained(import_transformers().AutoTokenizer, name)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of no files
        fail(f"{name} has no tokenizer files")
    return tokenizer
