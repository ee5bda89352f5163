"""Where things are: the newest checkpoint below a folder, and a checkpoint's companions."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dunnock.checkpoints.base3 import meta_of
from dunnock.checkpoints.huggingface import WEIGHT_FILES, is_shard, weights_in
from dunnock.checkpoints.llama2c import is_llama2c
from dunnock.checkpoints.pytorch import ZIP_MAGIC
from dunnock.checkpoints.training import is_nanochat
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError, listed, shown
from dunnock.notices import notice

_DEPTH = 4
_LEVELS_ABOVE = 3
_MOST_FOLDERS = 5000
_SKIPPED_FOLDERS = re.compile(r"[._].*|node_modules|site-packages|wandb")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
# What trainers save beside a model, in the same formats.
_NOT_MODELS = re.compile(
    r"(.*[_-])?(optim|optimi[sz]er|scheduler|scaler|rng_state|tokenizer|token_bytes|training_args)([_.-].*)",
    re.IGNORECASE,
)
# A number after one of these words, or else at the end of a name, counts training's progress.
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[_=-]?(\d+)", re.IGNORECASE)
_STEP = re.compile(
    r"(?<![a-z])(?:steps?|iter|iteration|it|checkpoint|ckpt)[_=-]?(\d+)", re.IGNORECASE
)
_LAST_NUMBER = re.compile(r"(?<![\d.])(\d+)\.[a-z]+$")
_METRIC = re.compile(r"\d+\.\d+")
# nanochat's trainer and the MoE script name some of these folders differently.
SOURCES = {"base": ["base"], "mid": ["mid"], "sft": ["chatsft", "sft"], "rl": ["chatrl", "rl"]}


def nanochat_base() -> Path:
    return Path(os.path.expanduser(os.environ.get("NANOCHAT_BASE_DIR") or "~/.cache/nanochat"))


def nearby_folders(checkpoint: Path) -> list[Path]:
    """Where a checkpoint's companions may be: beside it, above it, or in the working folder."""
    # A link's own place comes first: files in the hub's cache are links into a folder of blobs.
    places = (Path(os.path.abspath(checkpoint)), checkpoint.resolve())
    above = [folder for place in places for folder in place.parents[: 1 + _LEVELS_ABOVE]]
    return list(dict.fromkeys([*above, Path.cwd()]))


class Save(NamedTuple):
    path: Path
    run: str  # the path without what changes from one save to the next
    epoch: int
    step: int | None


def _found(path: Path, folder: Path) -> Save:
    name = path.relative_to(folder).as_posix()
    epochs, steps = _EPOCH.findall(name), _STEP.findall(name)
    name = _METRIC.sub("#", _STEP.sub("#", _EPOCH.sub("#", name)))
    if not steps:
        steps, name = _LAST_NUMBER.findall(name), _LAST_NUMBER.sub("#", name)
    return Save(path, name, int(epochs[-1]) if epochs else 0, int(steps[-1]) if steps else None)


def _runs(folder: Path) -> list[list[Save]]:
    """Newest first: runs by the time of their last save, and a run's saves by their numbers."""
    by_name: dict[str, list[Save]] = defaultdict(list)
    for path in _checkpoints(folder):
        found = _found(path, folder)
        by_name[found.run].append(found)
    runs = [
        sorted(run, key=lambda each: (each.epoch, each.step or 0, _time(each)), reverse=True)
        for run in by_name.values()
    ]
    return sorted(runs, key=lambda run: (_nanochat_rank(run[0].path), _time(run[0])), reverse=True)


def every_save(folder: Path) -> list[Save]:
    """In no order. What is named like a run's saves and holds no weights yet is among them."""
    # A Hugging Face folder may hold one model in two formats.
    paths = [
        path
        for path in _checkpoints(folder)
        if path.name not in WEIGHT_FILES or path == weights_in(path.parent)
    ]
    saves = [_found(path, folder) for path in paths]
    known = {place for path in paths for place in (path, *path.parents)}
    kinds = {kind: save for save in saves if (kind := _numbered_place(save.path, folder))}
    for (parent, pattern), sibling in kinds.items():
        for path in set(parent.iterdir()) - known:
            if (found := _found(path, folder)).run == pattern and not is_shard(path):
                saves.append(found._replace(run=sibling.run))
    return saves


def _numbered_place(path: Path, folder: Path) -> tuple[Path, str] | None:
    """The parent and the pattern of the file or folder whose name has a save's step."""
    for place in reversed([path, *path.parents[: len(path.relative_to(folder).parts) - 1]]):
        if (found := _found(place, folder)).step is not None:
            return place.parent, found.run
    return None


def _time(found: Save) -> tuple[float, Path]:
    return found.path.stat().st_mtime, found.path


def _nanochat_rank(path: Path) -> tuple[bool, int]:
    """nanochat's own scripts take the base model, and of those the deepest."""
    if not is_nanochat(path):
        return False, 0
    tag, stage = Path(os.path.abspath(path)).parents[:2]
    depth = re.match(r"d(\d+)", tag.name)
    return stage.name == "base_checkpoints", int(depth[1]) if depth else 0


def newest_first(folder: Path, step: int | None = None) -> list[Path]:
    """The last save of each run, or the save of this step. There is at least one."""
    if not (runs := _runs(folder)):
        if packs := sorted(folder.glob("*.dunnock")):
            raise DunnockError(
                f"{folder} holds no checkpoint. Name a pack itself: {listed(packs)}."
            )
        raise DunnockError(
            f"{folder} holds no model: no {listed(_SUFFIXES)} checkpoint in it or up to {_DEPTH} "
            "folders below. Name the checkpoint, or a folder above it."
        )
    stages = {run[0].path.parent.parent.name for run in runs if is_nanochat(run[0].path)}
    if len(stages) > 1:
        notice(f"There are several stages ({listed(sorted(stages))}). --source chooses among them.")
    if step is None:
        return [run[0].path for run in runs]
    numbered = next((run for run in runs if run[0].step is not None), [])
    if chosen := [each.path for each in numbered if each.step == step]:
        return chosen
    steps = sorted(each.step or 0 for each in numbered)
    known = f"Its steps are {listed(steps, 20)}" if steps else "No file's name has a step"
    raise DunnockError(f"The newest run in {folder} has no checkpoint of step {step}. {known}.")


def nanochat_run(base: Path, given: str | None, tag: str | None) -> Path:
    """`<base>/<source>_checkpoints/<tag>`, or as much of that as was asked for."""
    if (source := given or "base") not in SOURCES:
        raise DunnockError(f"--source must be one of {listed(SOURCES)}, not {shown(source)}.")
    stages = [base / f"{name}_checkpoints" for name in SOURCES[source]]
    is_stage = base.resolve().name in (each.name for each in stages) or (
        not given and base.resolve().name.endswith("_checkpoints")
    )
    stage = base if is_stage else next(filter(Path.is_dir, stages), None)
    if stage is None:
        raise DunnockError(
            f"There is no {stages[0]}. Name the folder above it, or set NANOCHAT_BASE_DIR to that."
        )
    if tag and not os.path.isdir(stage / tag):
        tags = sorted(each.name for each in stage.iterdir() if each.is_dir())
        raise DunnockError(f"{stage} has no model {shown(tag)}. It has {listed(tags) or 'none'}.")
    return stage / (tag or "")


def _checkpoints(folder: Path) -> Iterator[Path]:
    for count, (parent, folders, names) in enumerate(os.walk(folder, followlinks=True)):
        if count > _MOST_FOLDERS:
            raise DunnockError(
                f"{folder} has over {_MOST_FOLDERS:,} folders to search. Name one nearer the model."
            )
        if "pyvenv.cfg" in names:
            folders.clear()
            continue
        deep = len(Path(parent).relative_to(folder).parts) >= _DEPTH
        folders[:] = [name for name in folders if not deep and not _SKIPPED_FOLDERS.fullmatch(name)]
        yield from filter(_is_checkpoint, (Path(parent, name) for name in names))


def _is_checkpoint(path: Path) -> bool:
    if path.name in WEIGHT_FILES:
        return path.exists()
    if path.suffix not in _SUFFIXES or path.name.startswith(".") or not path.is_file():
        return False
    if is_shard(path) or (_NOT_MODELS.fullmatch(path.name) and "model" not in path.name):
        return False
    if path.suffix != ".bin" or meta_of(path).exists():
        return True
    try:  # training data ends in .bin too
        file = WeightFile(path)
    except DunnockError:
        return False
    is_named_so = re.search("model|weights|ckpt|checkpoint", path.stem, re.IGNORECASE)
    return is_llama2c(file) or (bool(is_named_so) and file.start.startswith(ZIP_MAGIC))
