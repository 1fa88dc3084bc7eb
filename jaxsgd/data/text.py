"""Text, as bytes for a language model to predict."""

from pathlib import Path

import numpy as np

from jaxsgd.data.dataset import Dataset, Split, fingerprint
from jaxsgd.data.images import is_visible
from jaxsgd.errors import UsageError

_SUFFIXES = (".txt", ".text", ".md", ".rst")
_HELD_OUT = 0.1


def text_files(folder: Path) -> list[Path]:
    files = (file for file in folder.rglob("*") if file.suffix.strip().lower() in _SUFFIXES)
    shown = (f for f in files if f.is_file() and all(map(is_visible, f.relative_to(folder).parts)))
    return sorted(shown, key=lambda file: str(file).casefold())


def read_text(files: list[Path], context: int) -> Dataset:
    """Windows of `context` bytes, each with its next bytes. The last tenth is for testing."""
    tokens = np.frombuffer(b"\n".join(map(_read, files)), np.uint8)
    windows = (len(tokens) - 1) // context
    if windows < 10:
        raise UsageError(
            f"{files[0]} has {len(tokens):,} bytes of text, too few for ten windows of "
            f"context={context}; give more text, or lower context"
        )
    whole = Split(*(tokens[start:][: windows * context].reshape(-1, context) for start in (0, 1)))
    cut = windows - round(_HELD_OUT * windows)
    train, test = whole.take(slice(cut)), whole.take(slice(cut, None))
    return Dataset(train, test, list(range(256)), None, None, fingerprint(whole), is_text=True)


def _read(file: Path) -> bytes:
    text = file.read_text("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise UsageError(f"{file} is neither UTF-8 text nor an .npz file; save it as one of them")
    return text.encode("utf-8", "surrogateescape")
