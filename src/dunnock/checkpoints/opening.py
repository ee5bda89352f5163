"""From what the user named to the reader of its format."""

import contextlib
import os
from pathlib import Path

from dunnock.checkpoints import hub
from dunnock.checkpoints.base3 import meta_of, read_base3
from dunnock.checkpoints.checkpoint import Checkpoint
from dunnock.checkpoints.discovery import newest_first
from dunnock.checkpoints.huggingface import (
    WEIGHT_FILES,
    is_shard,
    read_huggingface,
    shards_of,
    weights_in,
)
from dunnock.checkpoints.llama2c import is_llama2c, read_llama2c
from dunnock.checkpoints.pytorch import is_pytorch
from dunnock.checkpoints.safetensors import is_safetensors
from dunnock.checkpoints.training import NoWeightsError, read_training_checkpoint
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError

_FORMATS = (
    "Dunnock reads PyTorch checkpoints, safetensors, Hugging Face folders, llama2.c .bin files, "
    "and base-3 .bin files with their .bin.meta beside them."
)


def open_checkpoint(source: str | os.PathLike[str], *, with_tokenizer: bool = True) -> Checkpoint:
    """`with_tokenizer` says whether a model from the hub needs its own tokenizer fetched too."""
    if isinstance(source, str) and hub.is_hub_name(source):
        return _open_folder(hub.model_folder(source, with_tokenizer=with_tokenizer))
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise DunnockError(
            f"There is no file or folder {path}. Check the path, or name a model on the Hugging "
            "Face hub as owner/name."
        )
    return _open_folder(path) if path.is_dir() else _open_file(path)


def _open_folder(folder: Path) -> Checkpoint:
    if weights := weights_in(folder):
        return _open_file(weights)
    *newer, oldest = newest_first(folder)
    for path in newer:
        with contextlib.suppress(NoWeightsError):  # a data set, say, or a list of losses
            return _open_file(path)
    return _open_file(oldest)


def _open_file(path: Path) -> Checkpoint:
    if path.name == "config.json":
        return _open_folder(path.parent)
    if is_shard(path):
        index = weights_in(path.parent)
        if index is None or path not in shards_of(index):
            raise DunnockError(
                f"{path} is one shard of a model, and no index beside it names it. Copy the "
                "model's .index.json there too."
            )
        return read_huggingface(index)
    if path.name.endswith(".bin.meta"):
        return read_base3(WeightFile(path.with_suffix("")))
    file = WeightFile(path)
    if meta_of(path).exists():
        return read_base3(file)
    if path.name in WEIGHT_FILES or path.suffix == ".safetensors" or is_safetensors(file):
        return read_huggingface(path)
    if is_llama2c(file):
        return read_llama2c(file)
    if is_pytorch(file):
        return read_training_checkpoint(file)
    kind = "a GGUF file" if file.start.startswith(b"GGUF") else "of no known format"
    raise DunnockError(f"{path} is {kind}. {_FORMATS}")
