"""Names on the Hugging Face hub, as local folders. What is cached is used with no network."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dunnock.checkpoints.huggingface import shards_of, weights_in
from dunnock.errors import DunnockError
from dunnock.notices import notice, notices_are_shown

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {
    ".bin",
    ".ckpt",
    ".gguf",
    ".json",
    ".model",
    ".pkl",
    ".pt",
    ".pth",
    ".safetensors",
    ".txt",
}
# These predate the hub's owners, and are still known by their short names.
_SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{
        name: f"openai-community/{name}"
        for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
    },
}
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer.pkl")
_TOKENIZER_FILES = (
    *_TOKENIZERS,
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_SETTINGS = ("config.json", "generation_config.json")
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin")


def is_hub_name(text: str) -> bool:
    """False for whatever looks like a mistyped path, which must cause no network call."""
    path = Path(text)
    if not _NAME.fullmatch(text) or path.suffix in _FILE_SUFFIXES or os.path.exists(path.parts[0]):
        return False
    return "/" in text or text in _SHORT_NAMES


def model_folder(name: str, *, with_tokenizer: bool) -> Path:
    folder = _cached(name, ["config.json"])
    weights = weights_in(folder) if folder else None
    whole = weights and all(shard.exists() for shard in shards_of(weights))
    if folder and whole and (not with_tokenizer or _cached(name, _TOKENIZERS)):
        return folder
    folder = _download(name, (*_SETTINGS, *_SAFETENSORS, *_TOKENIZER_FILES))
    return folder if weights_in(folder) else _download(name, _PICKLES)


def tokenizer_folder(name: str) -> Path:
    return _cached(name, _TOKENIZERS) or _download(name, _TOKENIZER_FILES)


def _cached(name: str, any_of: Sequence[str]) -> Path | None:
    """The cached snapshot, if it holds one of these files."""
    from huggingface_hub import constants

    # The client's own look-up takes longer to import than a small model takes to load. The layout
    # of its cache is documented: refs/main names a folder of snapshots/.
    for known_as in (_full_name(name), name):
        repository = Path(constants.HF_HUB_CACHE, "models--" + known_as.replace("/", "--"))
        with contextlib.suppress(OSError):
            folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
            if any((folder / file).exists() for file in any_of):
                return folder
    return None


def _full_name(name: str) -> str:
    return _SHORT_NAMES.get(name, name)


def _download(name: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub

    notice(f"Downloading {name} from the Hugging Face hub. Later runs use the cached copy.")
    try:
        with _bars_as_notices():
            folder = huggingface_hub.snapshot_download(
                _full_name(name), allow_patterns=list(patterns)
            )
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DunnockError(
            f"{name} is not a file or folder here, and it could not be fetched from the Hugging "
            f"Face hub ({reason}). Check the name and the connection; for a private or gated "
            "model, run `hf auth login`."
        ) from error
    return Path(folder)


@contextlib.contextmanager
def _bars_as_notices() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    hide = not notices_are_shown() and not are_progress_bars_disabled()
    if hide:
        disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            enable_progress_bars()
