"""Where things are: the newest checkpoint below a folder, and a checkpoint's companions."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from dunnock.checkpoints.base3 import meta_of
from dunnock.checkpoints.huggingface import WEIGHT_FILES, is_shard
from dunnock.checkpoints.llama2c import is_llama2c
from dunnock.checkpoints.training import NANOCHAT_WEIGHTS
from dunnock.checkpoints.weight_file import WeightFile
from dunnock.errors import DunnockError, listed, shown
from dunnock.notices import notice

_DEPTH = 4
_LEVELS_ABOVE = 3
_MOST_FOLDERS = 5000
_SKIPPED_FOLDERS = re.compile(r"[._].*|node_modules|site-packages|wandb")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
# What trainers save beside a model, in the same formats.
_NOT_MODELS = re.compile(r"(.*[_-])?(optim|scheduler|scaler|rng_state)|tok|training_args", re.I)
_NUMBER = re.compile(r"\d+")
# nanochat's trainer and the MoE script name some of these folders differently.
SOURCES = {"base": ["base"], "mid": ["mid"], "sft": ["chatsft", "sft"], "rl": ["chatrl", "rl"]}


def nanochat_base() -> Path:
    return Path(os.path.expanduser(os.environ.get("NANOCHAT_BASE_DIR") or "~/.cache/nanochat"))


def nearby_folders(checkpoint: Path) -> list[Path]:
    """Where a checkpoint's companions may be: beside it, above it, or in the working folder."""
    # Links are not followed: files in the hub's cache are links into a folder of blobs.
    above = Path(os.path.abspath(checkpoint)).parents[: 1 + _LEVELS_ABOVE]
    return list(dict.fromkeys([*above, Path.cwd()]))


def newest_checkpoint(folder: Path, step: int | None = None) -> Path:
    """Files whose paths differ only in numbers are ordered by those, and others by their times."""
    stages = sorted(path.name for path in folder.glob("*_checkpoints"))
    if "base_checkpoints" in stages:
        if len(stages) > 1:
            notice(f"Taking the base model. --source chooses among {listed(stages)}.")
        folder /= "base_checkpoints"
    runs: dict[str, list[Path]] = defaultdict(list)
    for path in _checkpoints(folder):
        runs[_NUMBER.sub("#", str(path.relative_to(folder)))].append(path)
    if not runs:
        raise DunnockError(
            f"{folder} holds no model: no {listed(_SUFFIXES)} checkpoint in it or up to {_DEPTH} "
            "folders below. Name the checkpoint, or a folder above it."
        )

    def numbers(path: Path) -> list[int]:
        return [int(number) for number in _NUMBER.findall(str(path.relative_to(folder)))]

    latest = [max(paths, key=numbers) for paths in runs.values()]
    newest = max(latest, key=lambda path: (path.stat().st_mtime, str(path)))
    if step is None:
        return newest
    # The last number of a path is its step. Any before it name the run.
    steps = {
        numbers(path)[-1]: path
        for paths in sorted(runs.values(), key=lambda paths: newest in paths)
        for path in sorted(paths, key=numbers)
        if numbers(path) and _same_run(path, newest)
    }
    if step not in steps:
        known = (
            f"Its steps are {listed(sorted(steps), 20)}" if steps else "No file's name has a step"
        )
        raise DunnockError(f"{newest.parent} has no checkpoint of step {step}. {known}.")
    return steps[step]


def _same_run(path: Path, newest: Path) -> bool:
    return path.parent == newest.parent or not NANOCHAT_WEIGHTS.fullmatch(newest.name)


def nanochat_run(base: Path, source: str | None, tag: str | None) -> Path:
    """`<base>/<source>_checkpoints/<tag>`, or as much of that as was asked for."""
    if (source := source or "base") not in SOURCES:
        raise DunnockError(f"--source must be one of {listed(SOURCES)}, not {shown(source)}.")
    stages = [base / f"{name}_checkpoints" for name in SOURCES[source]]
    stage = next(filter(Path.is_dir, stages), None)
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
    if is_shard(path) or (_NOT_MODELS.match(path.name) and "model" not in path.name):
        return False
    if path.suffix != ".bin" or meta_of(path).exists():
        return True
    try:  # training data ends in .bin too
        return is_llama2c(WeightFile(path))
    except DunnockError:
        return False
