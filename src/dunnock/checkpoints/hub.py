"""Names on the Hugging Face hub, as local folders. What is cached is used with no network."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dunnock.checkpoints.huggingface import WEIGHT_FILES, shards_of, weights_in
from dunnock.errors import DunnockError
from dunnock.notices import notice, notices_are_shown

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {
    *(".bin", ".ckpt", ".draft", ".dunnock", ".gguf", ".json", ".meta", ".model", ".npz", ".onnx"),
    *(".pickle", ".pkl", ".pt", ".pth", ".safetensors", ".tar", ".txt", ".zip"),
}
# These predate the hub's owners, and are still known by their short names.
_SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{
        name: f"openai-community/{name}"
        for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
    },
}
# Of several forms of one thing, only the first that a repository has is fetched.
_WEIGHT_FORMS = (WEIGHT_FILES[:2], WEIGHT_FILES[2:])
_TOKENIZER_FORMS = (
    ("tokenizer.json", "tokenizer.model", "tokenizer.pkl"),
    ("vocab.json", "merges.txt", "spiece.model"),
)
_TOKENIZERS = tuple(name for form in _TOKENIZER_FORMS for name in form)
_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_SETTINGS = ("config.json", "generation_config.json")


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
    _announce(name)
    # The small files come first, so that whoever finds the weights cached has those too.
    _first_form(name, _TOKENIZER_FORMS, (*_SETTINGS, *_COMPANIONS))
    folder = _first_form(name, _WEIGHT_FORMS, _SETTINGS)
    if (weights := weights_in(folder)) is None:
        raise DunnockError(
            f"{name} on the Hugging Face hub has no model.safetensors or pytorch_model.bin. If it "
            f"has a checkpoint of another name, fetch it with `hf download {name}`, and name that."
        )
    missing = [shard.name for shard in shards_of(weights) if not shard.exists()]
    return _download(name, missing) if missing else folder


def tokenizer_folder(name: str) -> Path:
    if folder := _cached(name, _TOKENIZERS):
        return folder
    _announce(name)
    return _first_form(name, _TOKENIZER_FORMS, _COMPANIONS)


def _cached(name: str, any_of: Sequence[str]) -> Path | None:
    """The cached snapshot, if it holds one of these files."""
    from huggingface_hub import constants

    # The client's own look-up takes longer to import than a small model takes to load. The layout
    # of its cache is documented: refs/main names a folder of snapshots/.
    for known_as in (_full_name(name), name):
        repository = Path(constants.HF_HUB_CACHE, "models--" + known_as.replace("/", "--"))
        with contextlib.suppress(OSError):
            commit = (repository / "refs/main").read_text("utf-8").strip()
            if _has_any(folder := repository / "snapshots" / commit, any_of):
                return folder
    return None


def _full_name(name: str) -> str:
    return _SHORT_NAMES.get(name, name)


def _has_any(folder: Path, files: Sequence[str]) -> bool:
    return any((folder / file).exists() for file in files)


def _announce(name: str) -> None:
    notice(f"Downloading {name} from the Hugging Face hub. Later runs use the cached copy.")


def _first_form(name: str, forms: Sequence[Sequence[str]], beside: Sequence[str]) -> Path:
    for form in forms:
        if _has_any(folder := _download(name, (*beside, *form)), form):
            break
    return folder


def _download(name: str, files: Sequence[str]) -> Path:
    """Those of the files that the repository has."""
    import huggingface_hub

    patterns = list(map(glob.escape, files))
    try:
        with _bars_as_notices():
            folder = huggingface_hub.snapshot_download(_full_name(name), allow_patterns=patterns)
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise DunnockError(f"{name} is not a file or folder here, and {_cause(error)}") from error
    return Path(folder)


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            "on the Hugging Face hub it is gated. Accept its terms on its page there, and run "
            "`hf auth login`."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "the Hugging Face hub shows no such model. Check the name; if it is private, run "
            "`hf auth login`."
        )
    if isinstance(error.__cause__, errors.OfflineModeIsEnabled):
        return "it is not in the Hugging Face cache. Unset HF_HUB_OFFLINE to download it."
    reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"it could not be fetched from the Hugging Face hub ({reason}). Check the name, the "
        "connection and the space on the disk."
    )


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
