"""From a checkpoint and the user's code to a module that holds the weights."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dunnock.checkpoints import Checkpoint, open_checkpoint
from dunnock.errors import DunnockError, listed
from dunnock.usercode.building.built import Built
from dunnock.usercode.building.choosing import candidates, named
from dunnock.usercode.building.huggingface import make_plain
from dunnock.usercode.building.pickled import unpickle
from dunnock.usercode.building.tokenizers import guard_methods, tokenizer_in
from dunnock.usercode.building.weights import holds_other_weights, in_float32, load_weights
from dunnock.usercode.importing.project import Project
from dunnock.usercode.setting_names import is_config
from dunnock.usercode.settings import advice
from dunnock.usercode.settings.answers import Answer, Answers, Evidence, Origin, Preset
from dunnock.usercode.settings.arguments import parameters_of
from dunnock.usercode.settings.config_files import (
    folders_near,
    presets_near,
    recorded_in,
    unreadable_near,
)
from dunnock.usercode.settings.solving import solve, unseen
from dunnock.usercode.settings.trials import Builder, Trial, module_in

# What the Stream Mixer's script builds when its checkpoint has no config.
_STREAM_MIXER = Preset(None, {"n_embd": 128, "n_layer": 4, "n_streams": 16, "stream_dim": 64})


def from_code(
    source: str | os.PathLike[str],
    code: str,
    settings: Mapping[str, object],
    vocabulary: Callable[[], int | None],
) -> Built:
    project = Project(code)
    evidence = Evidence(settings, {}, {}, vocabulary)
    try:
        checkpoint: Checkpoint | DunnockError = open_checkpoint(source, with_tokenizer=False)
    except DunnockError as error:
        if not project.entry or not os.path.exists(os.path.expanduser(source)):
            raise
        checkpoint = error  # an adapter may know the format
    if isinstance(checkpoint, Checkpoint):
        evidence.recorded = recorded_in(checkpoint)
        evidence.shapes = {name: each.shape for name, each in checkpoint.tensors.items()}
    project.load(functools.partial(Answers(evidence).constant, set()))
    if project.entry and _loads_itself(named(project)):
        return _adapted(Builder(project, project.entry, evidence), source, checkpoint)
    if isinstance(checkpoint, DunnockError):
        raise checkpoint
    if checkpoint.module_class and (whole := unpickle(checkpoint, project)):
        advice.require_used(evidence, {})
        return _finished(project, whole, {}, [], checkpoint)
    builder, trial = _chosen(project, evidence, checkpoint)
    hidden = unseen(builder, trial)
    advice.require_used(evidence, trial.answers)
    unreadable = list(unreadable_near(checkpoint.path, _folders(project))) if hidden else []
    presets = _presets(builder, checkpoint) if hidden else []
    try:
        advice.require_known(builder, trial, hidden, presets)
    except DunnockError as error:
        raise DunnockError("\n".join([str(error), *unreadable])) from None
    notes = advice.assumptions(builder, trial, hidden) + unreadable
    if os.path.isdir(source):
        notes.insert(0, f"Took {checkpoint.path}, the newest checkpoint in {source}.")
    made = builder.build(builder.answers(trial.preset, trial.solved), "cpu")
    assert trial.fit
    notes += load_weights(module_in(made, builder.name), checkpoint, trial.fit)
    read = [trial.preset.file] if trial.preset and trial.preset.file else []
    built = _finished(project, made, trial.answers, notes, checkpoint, read)
    searched = folders_near(checkpoint.path, _folders(project)) if hidden else []
    return replace(built, searched=tuple(searched))


def _folders(project: Project) -> list[Path]:
    return [Path(project.main.__file__ or "").parent, *project.folders]


def _loads_itself(target: Any) -> bool:
    is_function = not isinstance(target, type | torch.nn.Module)
    return is_function and any(each.name == "checkpoint" for each in parameters_of(target))


def _adapted(
    builder: Builder, source: str | os.PathLike[str], checkpoint: Checkpoint | DunnockError
) -> Built:
    """A folder is passed as it is, unless Dunnock has picked a training checkpoint from it."""
    path = Path(os.path.expanduser(source))
    if isinstance(checkpoint, Checkpoint) and not path.is_file():
        is_export = checkpoint.format in ("huggingface", "tensors")
        if not (is_export and checkpoint.path.parent == path):
            path = checkpoint.path if path.exists() else checkpoint.path.parent
    answers = Answers(builder.evidence)
    made = builder.build(answers, "cpu", {"checkpoint": str(path)})
    advice.require_used(builder.evidence, answers.log)
    asked = {each.name for each in parameters_of(builder.target)} & answers.log.keys()
    advice.require_given(builder, {name: answers.log[name] for name in sorted(asked)})
    found = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(path, "", {}, {})
    notes = []
    if holds_other_weights(module_in(made, builder.name), found):
        notes.append(
            f"The module that {builder.name} returns does not hold the weights of {found.path}. A "
            "function that takes `checkpoint` must load them itself; drop that argument to have "
            "them loaded."
        )
    return _finished(builder.project, made, answers.log, notes, found)


def _chosen(project: Project, evidence: Evidence, checkpoint: Checkpoint) -> tuple[Builder, Trial]:
    tried: list[tuple[Builder, Trial]] = []
    groups = [[project.entry]] if project.entry else list(candidates(project, evidence.shapes))
    for names in groups:
        builders = [Builder(project, name, evidence) for name in names]
        results = [(each, solve(each, _presets(each, checkpoint))) for each in builders]
        # When the model cannot be built, one of its parts must not pass for it.
        is_runner_up = bool(tried)
        tried += results
        if is_runner_up:
            results = [each for each in results if _takes_all(each[1], evidence)]
        least = min((trial.cost for _, trial in results if trial.fits), default=None)
        fitting = [each for each in results if each[1].fits and each[1].cost == least]
        if len(fitting) > 1:
            fit = [builder.name for builder, _ in fitting]
            raise DunnockError(
                f"The weights fit several classes of {project.place}: {listed(fit)}. Name one, as "
                f"in --code {project.place}:{fit[-1]}."
            )
        if fitting:
            return fitting[0]
    builder, trial = min(tried[: len(groups[0])], key=lambda each: each[1].cost)
    raise advice.failure(builder, trial, checkpoint.path)


def _takes_all(trial: Trial, evidence: Evidence) -> bool:
    """Whether every stored matrix has its place, or is a copy of one that has."""
    if not trial.fit:
        return False
    placed = tuple(f".{name}" for name in trial.fit.names)
    return all(len(evidence.shapes[name]) < 2 or name.endswith(placed) for name in trial.fit.spare)


def _presets(builder: Builder, checkpoint: Checkpoint) -> list[Preset]:
    target, project = builder.target, builder.project
    order = [each.name for each in parameters_of(target)]
    presets = presets_near(checkpoint.path, _folders(project), builder.name, order)
    is_mixer = hasattr(target, "from_config") and hasattr(target, "forward_with_states")
    has_config = any(map(is_config, checkpoint.extras))
    return [_STREAM_MIXER, *presets] if is_mixer and not has_config else presets


def _finished(
    project: Project,
    made: Any,
    answers: Mapping[str, Answer],
    notes: list[str],
    checkpoint: Checkpoint,
    read: list[Path] | None = None,
) -> Built:
    module = module_in(made, project.entry or project.place)
    others = [each for each in made if each is not module] if isinstance(made, tuple | list) else []
    tokenizer = next((each for each in others if not isinstance(each, dict | int | None)), None)
    if tokenizer is None:
        tokenizer = tokenizer_in(project, module)
    if type(tokenizer).__module__ in project.modules:
        guard_methods(tokenizer)
    beside = [checkpoint.path.with_name(name) for name in ("config.json", _meta(checkpoint.path))]
    sources = [
        *project.files,
        *project.borrowed,
        *project.data,
        *(read or []),
        *filter(Path.is_file, beside),
    ]
    if project.main.__file__:
        sources.append(Path(project.main.__file__))
    make_plain(module)
    distinct = dict.fromkeys(path.absolute() for path in sources)
    return Built(
        in_float32(module),
        {name: each for name, each in answers.items() if each.origin is not Origin.DERIVED},
        recorded_in(checkpoint),
        (*project.execution.notes.values(), *notes),
        tokenizer,
        tuple(path for path in distinct if path != checkpoint.path.absolute()),
        checkpoint.path,
        checkpoint.step,
        checkpoint.loss,
    )


def _meta(path: Path) -> str:
    return f"meta_{path.stem.removeprefix('model_')}.json"
