"""`--show`, and `-k`, which under beams means the same."""

from collections.abc import Mapping
from typing import Any

from dunnock.cli.option_flags import SHORT_K, SHOW
from dunnock.errors import DunnockError
from dunnock.notices import notice
from dunnock.options import MOST_BEAMS, MOST_SAMPLES, Integer, checked, checked_options, resolve

_OURS = {SHORT_K: ("-k (--top-k)", Integer(0)), SHOW: ("--show", Integer(1, MOST_SAMPLES))}


def checked_choices(choices: Mapping[str, object]) -> dict[str, Any]:
    """Options, `SHOW` and `SHORT_K`, in their plain form. None means that one is not set."""
    ours = {
        key: checked(*_OURS[key], choices[key]) for key in _OURS if choices.get(key) is not None
    }
    return checked_options(_options_of(choices)) | ours


def with_k_settled(choices: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    settled = dict(choices)
    if (k := settled.pop(SHORT_K, None)) is None:
        return settled
    options = resolve(_options_of(choices), defaults)
    if k == 0 or options.beams == 1:
        if k > 1 and options.temperature == 0 and defaults.get("beams", 1) > 1:
            notice("Greedy decoding has one answer, so -k shows no more. Use beams for several.")
        return settled | {"top_k": k}
    if SHOW in choices:
        raise DunnockError("Under beams, -k means --show. Give only one of them.")
    return settled | {SHOW: k} if k > 1 else settled  # the regex script prints one with no score


def options_for(choices: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with enough candidates to show: beams, or samples if a draw was asked for."""
    options, show = _options_of(choices), choices.get(SHOW, 1)
    resolved = resolve(options, defaults)
    if show <= max(resolved.beams, resolved.samples):
        return options
    if resolved.samples > 1 or not _allows_beams(options, defaults):
        return options | {"samples": show}
    if show > MOST_BEAMS:
        raise DunnockError(
            f"--show {show} needs as many beams, and the most is {MOST_BEAMS}. Show fewer, or "
            "draw them with --samples."
        )
    return options | {"beams": show}


def _allows_beams(options: dict[str, Any], defaults: Mapping[str, Any]) -> bool:
    try:
        resolve(options | {"beams": MOST_BEAMS}, defaults)
    except DunnockError:
        return False
    return True


def _options_of(choices: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in choices.items() if name not in _OURS}
