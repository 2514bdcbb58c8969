"""Read text files: whole, or as one text on each line."""

from pathlib import Path


def read_text(path: Path, hint: str = "; save it as UTF-8") -> str:
    """`hint` ends the message for a file that is not UTF-8."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}){hint}") from error
    if "\0" in text:  # UTF-16 without its mark would pass for UTF-8
        raise ValueError(f"{path} is not UTF-8 text (it has null bytes){hint}")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text


def read_lines(path: Path) -> list[str]:
    """An empty line is an empty text, so that results match lines by number; those at the end are dropped."""
    return [line.strip() for line in read_text(path).rstrip().split("\n")]
