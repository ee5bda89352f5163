"""Finding the settings that make a module's tensors the shapes of the checkpoint's."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dunnock.notices import Progress
from dunnock.usercode.setting_names import Role, is_for_training, plain, role_of
from dunnock.usercode.settings.answers import Answer, Origin, Preset
from dunnock.usercode.settings.shapes import sizes_by_layer
from dunnock.usercode.settings.trials import Builder, Trial

_MOST_TRIALS = 400
_MOST_PRESETS = 40
_LARGEST_COUNT = 256  # of layers or experts to try, as each takes time to build
_COUNTS = (Role.LAYERS, Role.HEADS, Role.KV_HEADS, Role.EXPERTS)
_HEAD_ROLES = (Role.HEADS, Role.KV_HEADS, Role.HEAD_SIZE)
_LIST_OF_SIZES = re.compile(r".*(sizes|dims|widths|channels|units)", re.IGNORECASE)


def solve(builder: Builder, presets: Sequence[Preset]) -> Trial:
    """The first attempt that fits, or else the nearest."""
    trial = _started(builder, None)
    if builder.uses_from_config and trial.error:
        builder.uses_from_config = False
        if (direct := _started(builder, None)).error:
            builder.uses_from_config = True
        else:
            trial = direct
    trial = _best_preset(builder, trial, presets)
    with Progress("Working out the model's sizes", _MOST_TRIALS) as progress:
        budget = map(progress.reach, range(_MOST_TRIALS))
        while trial.fit and trial.cost and (better := _improved(builder, trial, budget)):
            trial = better
    return trial


def _improved(builder: Builder, trial: Trial, budget: Iterator[object]) -> Trial | None:
    """By one change, or else by two, as when only a product of two settings has been right."""
    assert trial.fit
    detours = []
    for change, _ in zip(_changes(builder, trial), budget, strict=False):
        if (changed := _changed(builder, trial, change)).cost < trial.cost:
            return changed
        if changed.fit and trial.fit.misshapen.keys() - changed.fit.misshapen.keys():
            detours.append((change, changed))
    for first, detour in sorted(detours, key=lambda each: each[1].cost):
        others = (each for each in _changes(builder, detour) if each.keys() != first.keys())
        for change, _ in zip(others, budget, strict=False):
            if (changed := _changed(builder, detour, change)).cost < trial.cost:
                return changed
    return None


def _free(trial: Trial) -> dict[str, Answer]:
    answers = trial.answers.items()
    return {name: each for name, each in answers if not each.is_firm and not is_for_training(name)}


def _started(builder: Builder, preset: Preset | None) -> Trial:
    """A default may not go with what is known, as 12 heads do not with a width of 64."""
    trial = builder.attempt(preset)
    return _repaired(builder, trial) if trial.error else trial


def _repaired(builder: Builder, trial: Trial) -> Trial:
    heads = {name: 1 for name in _free(trial) if role_of(name) in (Role.HEADS, Role.KV_HEADS)}
    guessed = [n for n, each in _free(trial).items() if each.origin is Origin.GUESS]
    unknown = [name for name in guessed if not role_of(name)]
    widths = {n: builder.evidence.guess(n) for n in _free(trial) if role_of(n) is Role.WIDTH}
    sizes = (1, 8, 64, builder.evidence.guess("width"))
    options = [widths, heads, widths | heads, *(dict.fromkeys(unknown, n) for n in sizes)]
    options.append({name: [sizes[-1]] for name in guessed if _LIST_OF_SIZES.fullmatch(name)})
    for change in filter(None, options):
        if not (repaired := builder.attempt(trial.preset, {**change, **trial.solved})).error:
            return repaired
    # With the stored width, the error is more likely the real one.
    return builder.attempt(trial.preset, {**widths, **trial.solved}) if widths else trial


def _changed(builder: Builder, trial: Trial, change: dict[str, Any]) -> Trial:
    changed = builder.attempt(trial.preset, {**trial.solved, **change})
    is_width = any(role_of(name) is Role.WIDTH for name in change)
    return _repaired(builder, changed) if changed.error and is_width else changed


def _best_preset(builder: Builder, plain_trial: Trial, presets: Sequence[Preset]) -> Trial:
    """The one that comes nearest to fitting, and of those the one that leaves least unknown."""
    open_names = [n for n, each in plain_trial.answers.items() if not each.is_firm]
    wanted = {role_of(name) or plain(name) for name in open_names if not is_for_training(name)}

    def overlap(preset: Preset) -> int:
        return len(wanted & {role_of(key) or plain(key) for key in preset.values})

    def rank(trial: Trial) -> tuple[float, int]:
        answers = [each for name, each in trial.answers.items() if not is_for_training(name)]
        return trial.cost, -sum(each.origin is Origin.SIBLING for each in answers)

    useful = sorted(filter(overlap, presets), key=overlap, reverse=True)[:_MOST_PRESETS]
    return min([plain_trial, *(_started(builder, each) for each in useful)], key=rank)


def _changes(builder: Builder, trial: Trial) -> Iterator[dict[str, Any]]:
    """The likeliest first. Heads come last, since a wrong count can make the shapes fit too."""
    assert trial.fit
    free = {name: each.value for name, each in _free(trial).items()}
    derived = [name for name in free if trial.answers[name].origin is Origin.DERIVED]
    # A value that was made up is wrong sooner than one that the author wrote.
    written = [name for name in free if trial.answers[name].origin is not Origin.GUESS]
    names = sorted(
        free, key=lambda n: (n in derived, role_of(n) is Role.HEADS, n in written, not role_of(n))
    )
    sizes = trial.fit.sizes
    proposals: list[tuple[int, str, Any]] = []
    for name in names:
        value, role = free[name], role_of(name)
        if role is Role.VOCABULARY and trial.fit.misshapen and builder.evidence.vocabulary:
            proposals.append((0, name, builder.evidence.vocabulary))
        if isinstance(value, bool):
            proposals.append((2, name, not value))
            continue
        if _is_list_of_sizes(value):
            proposals += [(2, name, each) for each in sizes_by_layer(builder.evidence.shapes)]
            continue
        late = 3 * (name in derived or role is Role.HEADS)
        for built, stored in sizes:
            for tier, candidate in _candidates(value, built, stored):
                if role not in _COUNTS or candidate <= _LARGEST_COUNT:
                    proposals.append((tier + late * (tier > 1), name, candidate))
        if type(value) is int and not trial.fit.misshapen:  # a stride, or a switch that counts
            proposals += [(7, name, each) for each in (0, 1, 2, 3, 4)]
        if role in (Role.LAYERS, Role.WIDTH):
            proposals.append((1, name, builder.evidence.guess(name)))
    ordered = dict.fromkeys((n, v) for _, n, v in sorted(proposals, key=lambda each: each[0]))
    typed = ((n, type(free[n])(v) if isinstance(v, tuple) else v) for n, v in ordered)
    return ({name: value} for name, value in typed if value != free[name])


def _is_list_of_sizes(value: Any) -> bool:
    return type(value) in (list, tuple) and {type(each) for each in value} == {int}


def _candidates(value: Any, built: int, stored: int) -> Iterator[tuple[int, Any]]:
    """Values that could turn a size of `built` into `stored`, each with its unlikeliness."""
    if value is None:
        yield 3, stored
    if not built or not stored or not isinstance(value, int | float) or value <= 0:
        return
    if isinstance(value, float):
        yield 3, value * stored / built
        yield 4, value * (stored + 0.5) / built  # the product is usually rounded down
        return
    if value == built:
        yield 1, stored
    if value * stored % built == 0:
        yield 2 if built % value == 0 else 3, value * stored // built
    if value * built % stored == 0:
        yield 4, value * built // stored
    for factor in (1, 2, 3, 4):
        if (stored - built) % factor == 0 and (shifted := value + (stored - built) // factor) > 0:
            yield 5, shifted
    if value <= 8 and built % value == 0:  # a multiplier, written as an integer
        yield 6, value * stored / built
    if value < built:  # a number that a size is rounded up to a multiple of
        yield from ((6, each) for each in (32, 64, 128, 256) if stored % each == 0)


def unseen(builder: Builder, trial: Trial) -> list[str]:
    """The settings that nothing firm gave, and that other values of would fit as well."""
    free = {n: each for n, each in _free(trial).items() if each.origin is not Origin.DERIVED}
    trusted = (Origin.GIVEN, Origin.RECORDED)
    doubtful = [name for name, each in free.items() if each.origin not in trusted]
    return [name for name in doubtful if not _is_shown(builder, trial, name, free)]


def _is_shown(builder: Builder, trial: Trial, name: str, free: dict[str, Answer]) -> bool:
    value = free[name].value
    if isinstance(value, bool):
        changes: list[dict[str, Any]] = [{name: not value}]
    elif isinstance(value, int | float):
        changes = [{name: value * 2 or 1}]
    elif _is_list_of_sizes(value):
        changes = [{name: type(value)(each * 2 for each in value)}]
    else:
        return False
    if role_of(name) is Role.HEADS and isinstance(value, int):
        # Twice the heads at half the size make the same matrices.
        partners = [n for n in free if n != name and role_of(n) in _HEAD_ROLES]
        changes = []
        for factor, count in itertools.product((2, 3, 1 / 2, 1 / 3), range(len(partners) + 1)):
            for chosen in itertools.combinations([n for n in partners if free[n].value], count):
                scales = {n: 1 / factor if role_of(n) is Role.HEAD_SIZE else factor for n in chosen}
                exact = {n: free[n].value * scale for n, scale in (scales | {name: factor}).items()}
                if all(abs(each - round(each)) < 1e-6 for each in exact.values()):
                    changes.append({n: round(each) for n, each in exact.items()})
    shown = False
    for change in changes:
        other = builder.attempt(trial.preset, {**trial.solved, **change})
        if other.fit and other.cost <= trial.cost:
            return False
        shown = shown or other.fit is not None
    return shown
