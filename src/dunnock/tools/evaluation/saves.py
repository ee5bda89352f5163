"""The checkpoints below a folder, in the order of training."""

import itertools
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from dunnock.checkpoints import open_checkpoint
from dunnock.checkpoints.discovery import Save, every_save, nanochat_base, nanochat_run
from dunnock.checkpoints.huggingface import WEIGHT_FILES, weights_in
from dunnock.checkpoints.training import NoWeightsError
from dunnock.errors import DunnockError, listed
from dunnock.notices import Progress, notice
from dunnock.tools.locate import locate


@dataclass(frozen=True)
class Stage:
    """A checkpoint, and its place in training."""

    path: Path
    name: str
    run: str
    epoch: int  # 0 if its name has none
    step: int | None


def stages_in(
    named: str | None, source: str | None, tag: str | None, *, has_code: bool = False
) -> list[Stage]:
    """Empty unless the command line names a folder with several checkpoints."""
    in_nanochat = source is not None or tag is not None
    top = nanochat_base() if in_nanochat and named is None else locate(named, None, None, None)
    folder = Path(os.path.expanduser(top))
    if not os.path.isdir(folder):
        return []
    if in_nanochat:
        folder = nanochat_run(folder, source, tag)
    saves = every_save(folder)
    is_numbered = any(save.step is not None or save.epoch for save in saves)
    if len(saves) < 2 or (weights_in(folder) and not is_numbered):
        return []
    stages, others = [], []
    with Progress("Looking at the checkpoints", len(saves)) as progress:
        for done, save in enumerate(saves):
            progress.reach(done)
            try:
                stages.append(_stage(save, folder, open_checkpoint(save.path).step))
            except NoWeightsError:  # a data set, say, or a list of losses
                others.append(_stage(save, folder, None))
            except DunnockError:  # loading it will say why, or its own code will know how
                stages.append(_stage(save, folder, None))
    if has_code and not stages:  # which may read any format
        stages, others = others, []
    if len(stages) < 2:
        return []
    if others:
        notice(
            f"These hold no weights, and are left out: {listed(sorted(s.name for s in others))}."
        )
    return _in_order(stages)


def _stage(save: Save, folder: Path, recorded: int | None) -> Stage:
    is_inside = save.path.name in WEIGHT_FILES and save.path.parent != folder
    name = (save.path.parent if is_inside else save.path).relative_to(folder).as_posix()
    return Stage(save.path, name, save.run, save.epoch, save.step if recorded is None else recorded)


def counts_by_epoch(stages: list[Stage]) -> bool:
    """Whether only epochs give their order, as steps are missing or start again with each."""
    for run in {stage.run for stage in stages if stage.epoch}:
        places = sorted((s.epoch, -1 if s.step is None else s.step) for s in stages if s.run == run)
        if any(later[1] <= earlier[1] for earlier, later in itertools.pairwise(places)):
            return True
    return False


def _in_order(stages: list[Stage]) -> list[Stage]:
    """Runs are kept apart. A lone file such as `best.pt` takes its place in an only run."""
    series = {run for run, count in Counter(stage.run for stage in stages).items() if count > 1}
    by_epoch = counts_by_epoch(stages)

    def place(stage: Stage) -> tuple[object, ...]:
        run = (stage.run not in series, stage.run) if len(series) > 1 else ()
        epoch = (stage.run not in series, stage.epoch) if by_epoch else ()
        return run, epoch, stage.step is None, stage.step or 0, stage.name

    return sorted(stages, key=place)
