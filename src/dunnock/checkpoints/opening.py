"""From what the user named to the reader of its format."""

import os
from pathlib import Path

from dunnock.checkpoints import hub
from dunnock.checkpoints.checkpoint import Checkpoint
from dunnock.checkpoints.huggingface import WEIGHT_FILES, read_huggingface, weights_in
from dunnock.checkpoints.llama2c import is_llama2c, read_llama2c
from dunnock.checkpoints.safetensors import is_safetensors
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError, listed

_FORMATS = "Dunnock reads Hugging Face folders with safetensors weights, and llama2.c .bin files."
_OTHER_FORMATS = {b"GGUF": "a GGUF file", b"PK\3\4": "a PyTorch or zip file", b"\x80": "a pickle"}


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
        return read_huggingface(weights)
    models = [path for path in sorted(folder.glob("*.bin")) if is_llama2c(WeightFile(path))]
    if len(models) > 1:
        names = listed(path.name for path in models)
        raise DunnockError(f"{folder} holds several models ({names}). Name the one to run.")
    if not models:
        raise DunnockError(f"{folder} holds no {WEIGHT_FILES[0]} and no other model. {_FORMATS}")
    return _open_file(models[0])


def _open_file(path: Path) -> Checkpoint:
    file = WeightFile(path)
    if path.name in ("config.json", *WEIGHT_FILES) or path.match("model-*-of-*.safetensors"):
        return _open_folder(path.parent)
    if path.suffix == ".safetensors" or is_safetensors(file):
        return read_huggingface(path)
    if is_llama2c(file):
        return read_llama2c(file)
    kinds = (kind for magic, kind in _OTHER_FORMATS.items() if file.start.startswith(magic))
    raise DunnockError(f"{path} is {next(kinds, 'of no known format')}. {_FORMATS}")
