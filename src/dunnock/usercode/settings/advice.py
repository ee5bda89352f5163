"""What the user is told about settings: what was assumed, what is unknown, and what to type."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dunnock.errors import DunnockError, listed, shown, suggestion
from dunnock.usercode.setting_names import (
    Role,
    is_for_training,
    is_layer_bias,
    plain,
    role_of,
    same_setting,
)
from dunnock.usercode.settings.adapters import class_adapter, script_adapter
from dunnock.usercode.settings.answers import Answer, Evidence, Origin, Preset
from dunnock.usercode.settings.trials import Builder, Trial


def _pairs(answers: Mapping[str, Answer], names: list[str]) -> str:
    return ", ".join(f"{name}={shown(answers[name].value, 30)}" for name in names)


def _contradicted(trial: Trial) -> bool:
    """Whether the shapes overruled the sibling file, which then describes another model."""
    keys = trial.preset.values if trial.preset else ()
    sizes = [n for n in trial.solved if role_of(n) not in (Role.VOCABULARY, Role.CONTEXT)]
    return any(same_setting(key, name) for key in keys for name in sizes)


def require_known(
    builder: Builder, trial: Trial, unseen: list[str], presets: Sequence[Preset]
) -> None:
    """A value that Dunnock made up must be one that the shapes confirm."""
    before = builder.attempt(trial.preset).answers if trial.solved else trial.answers
    unknown = [
        name
        for name in unseen
        if role_of(name) not in (Role.CONTEXT, Role.VOCABULARY)
        and not is_layer_bias(name)
        and (
            before.get(name, trial.answers[name]).origin is Origin.GUESS
            or (name in trial.solved and role_of(name) is Role.HEADS)
        )
    ]
    offers = _offers(builder, trial, unknown, presets)
    if offers:
        files = listed(dict.fromkeys(str(file) for _, file in offers.values()))
        flags = [f"--set {n}={offers[n][0]}" if n in offers else _flags([n]) for n in unknown]
        raise DunnockError(
            f"{builder.name} needs {listed(unknown, 20)}, which the checkpoint does not record and "
            f"no tensor's shape shows. The values here are from {files}, where other sizes differ "
            f"from the checkpoint's. If training used them, add {' '.join(flags)}"
        )
    _require_none(builder, unknown)


def _offers(
    builder: Builder, trial: Trial, unknown: list[str], presets: Sequence[Preset]
) -> dict[str, tuple[object, Path | None]]:
    """Values from files that describe another size of the model, so only the user can confirm."""
    offers: dict[str, tuple[object, Path | None]] = {}
    for name in unknown:
        for preset in presets:
            answer = builder.answers(preset, {}).known(name)
            if not answer or not isinstance(answer.value, int | float):
                continue
            if builder.attempt(trial.preset, {**trial.solved, name: answer.value}).fits:
                offers[name] = answer.value, preset.file
                break
    return offers


def require_given(builder: Builder, answers: Mapping[str, Answer]) -> None:
    """For an adapter that loads the weights itself, so that no shape confirms anything."""
    guessed = [name for name, each in answers.items() if each.origin is Origin.GUESS]
    _require_none(builder, [name for name in guessed if role_of(name) is not Role.VOCABULARY])


def _require_none(builder: Builder, unknown: list[str]) -> None:
    if unknown:
        raise DunnockError(
            f"{builder.name} needs {listed(unknown, 20)}, which no file records and no tensor's "
            f"shape shows. Add {_flags(unknown)}, with the values used in training."
        )


def _flags(names: list[str]) -> str:
    return " ".join(f"--set {name}={'N' if role_of(name) else 'VALUE'}" for name in names)


def require_used(evidence: Evidence, answers: Mapping[str, Answer]) -> None:
    used = {each.key for each in answers.values() if each.origin is Origin.GIVEN}
    for name in sorted(evidence.given.keys() - used - {"context"}):
        if rival := next((key for key in answers if same_setting(key, name)), None):
            raise DunnockError(
                f"--set {name}={evidence.given[name]} cannot be used: this model calls it {rival}, "
                f"and that is {shown(answers[rival].value)}. Leave it out."
            )
        known = [*answers, "context"]
        hint = suggestion(name, known) or f" It has {listed(known, 20)}."
        raise DunnockError(f"This model has no setting {shown(name)}.{hint}")


def assumptions(builder: Builder, trial: Trial, unseen: list[str]) -> list[str]:
    answers = {name: each for name, each in trial.answers.items() if not is_for_training(name)}

    def having(*origins: Origin) -> list[str]:
        return [name for name, each in answers.items() if each.origin in origins]

    notes = []
    if from_file := having(Origin.SIBLING):
        source = trial.preset and trial.preset.file
        doubt = " Its other sizes do not fit, so check these." if _contradicted(trial) else ""
        origin = f"in {source}" if source else "in the Stream Mixer's script"
        notes.append(f"Took {_pairs(answers, from_file)}, as {origin}.{doubt}")
    if inferred := [name for name in having(Origin.SOLVED, Origin.GUESS) if name not in unseen]:
        notes.append(f"Took {_pairs(answers, inferred)} from the shapes of the tensors.")
    # The file's own constants are the truth, unless it has changed since training.
    stale = any(role_of(name) is not Role.VOCABULARY for name in trial.solved)
    kept = having(Origin.DEFAULT, Origin.SOLVED, Origin.GUESS) + [
        name for name in having(Origin.CONSTANT) if stale or role_of(name) is Role.HEADS
    ]
    kept = [n for n in kept if n in unseen and answers[n].is_literal]
    if kept:
        kept.sort(key=lambda name: role_of(name) is not Role.HEADS)
        notes.append(
            f"The checkpoint does not record or show {listed(kept, 20)}. Assumed "
            f"{_pairs(answers, kept)}. If training used other values, pass {_flags(kept[:1])}"
            f"{' and so on' if kept[1:] else ''}."
        )
    return notes + unread(builder.evidence.recorded, trial.answers)


def unread(recorded: Mapping[str, Any], answers: Mapping[str, Answer]) -> list[str]:
    used = {each.key for each in answers.values()} | {plain(name) for name in answers}
    overruled = [
        f"The checkpoint records {key}={recorded[key]}, but its tensors need {each.value}."
        for key, each in answers.items()
        if each.origin is Origin.SOLVED and recorded.get(key, each.value) != each.value
    ]
    left = [
        f"{key}={shown(value, 30)}"
        for key, value in recorded.items()
        if isinstance(value, int | float | str)
        and not ({key, plain(key)} & used or is_for_training(key) or role_of(key) is Role.CONTEXT)
        and not any(same_setting(key, n) and each.value == value for n, each in answers.items())
    ]
    if not left:
        return overruled
    return [*overruled, f"The checkpoint records {listed(left, 20)}, which the code does not take."]


def failure(builder: Builder, trial: Trial, checkpoint: object) -> DunnockError:
    if trial.fit and not (trial.fit.names or builder.project.entry):
        stored = listed(builder.evidence.shapes, 2)
        return DunnockError(
            f"The weights of {checkpoint} ({stored}) do not fit {builder.name}, nor any other "
            f"class of {builder.project.place}. Name the file that defines the model. "
            f"{script_adapter(builder.project)}"
        )
    guessed = [
        name
        for name, each in trial.answers.items()
        if each.origin is Origin.GUESS
        and not is_for_training(name)
        and role_of(name) not in (Role.VOCABULARY, Role.WIDTH, Role.LAYERS, Role.CONTEXT)
    ]
    firm = [n for n, each in trial.answers.items() if each.is_firm and not is_for_training(n)]
    if trial.fit:
        problem = f"The weights of {checkpoint} do not fit {builder.name}: {trial.fit.problems()}."
        way_out = "Check that this is the code that was trained, or correct a size with --set"
    else:
        problem = str(trial.error)
        way_out = "Correct that, or give a setting with --set"
    problem += f"\nIt was built with {_pairs(trial.answers, firm)}." if firm else ""
    if guessed:
        way_out = f"No file records {listed(guessed, 20)}. Add {_flags(guessed)}"
    return DunnockError(f"{problem}\n{way_out}. {class_adapter(builder, trial.answers, guessed)}")
