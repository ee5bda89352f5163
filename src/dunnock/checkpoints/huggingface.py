"""Weights in one file or in shards, with any `config.json` beside them, as Hugging Face has it."""

import re
from pathlib import Path

from dunnock.checkpoints.checkpoint import Checkpoint
from dunnock.checkpoints.pytorch import read_pickled
from dunnock.checkpoints.safetensors import read_safetensors
from dunnock.checkpoints.tensor import Tensor
from dunnock.checkpoints.training import tensors_in
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError, listed, shown
from dunnock.files import read_json

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def is_shard(path: Path) -> bool:
    """`model-3-of-10.pt` is a whole model, on its way through ten epochs."""
    return bool(re.search(r"model.*-\d+-of-\d+\.(safetensors|bin)$", path.name))


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)


def shards_of(weights: Path) -> list[Path]:
    if weights.suffix != ".json":
        return [weights]
    places = read_json(weights).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise DunnockError(f"{weights} has no weight_map. Copy or download it again.")
    for name in places.values():
        if not (isinstance(name, str) and name.isprintable() and Path(name).name == name != ""):
            raise DunnockError(f"{weights} names {shown(name)}, which is not a file beside it.")
    return [weights.with_name(name) for name in sorted(set(places.values()))]


def _tensors_of(file: WeightFile) -> dict[str, Tensor]:
    if file.path.suffix == ".bin":
        return tensors_in(read_pickled(file), file.path)
    return read_safetensors(file)


def read_huggingface(weights: Path) -> Checkpoint:
    config = weights.with_name("config.json")
    settings = read_json(config) if config.exists() else {}
    tensors: dict[str, Tensor] = {}
    for shard in shards_of(weights):
        found = _tensors_of(WeightFile(shard))
        if repeated := sorted(found.keys() & tensors.keys()):
            raise DunnockError(
                f"{shard} repeats tensors of another shard ({listed(repeated)}), so the shards "
                "are from different saves. Copy the model again."
            )
        tensors |= found
    generation = weights.with_name("generation_config.json")
    return Checkpoint(
        weights,
        "huggingface" if "model_type" in settings else "tensors",
        tensors,
        settings,
        read_json(generation) if generation.exists() else {},
    )
