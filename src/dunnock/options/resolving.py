"""The caller's options over a model's defaults, and which of them cannot go together."""

import itertools
from collections.abc import Mapping
from typing import Any

from dunnock.errors import DunnockError, shown
from dunnock.options.table import FIELDS, Options, checked_options

TRUNCATIONS = (
    *("top_k", "top_p", "min_p", "tail_free", "typical_p"),
    *("top_n_sigma", "epsilon_cutoff", "eta_cutoff", "xtc"),
)
# Each of these is pointless unless tokens are drawn.
_OF_A_DRAW = (*TRUNCATIONS, "smoothing", "dynatemp", "muse", "muse_start", "mirostat", "samples")
_MBR_SAMPLES = 10
ORDER_PRESET = "llama.cpp"

_CONFLICTS = [
    *(("beams", name) for name in ("temperature", "drugs", *_OF_A_DRAW)),
    *(("mirostat", name) for name in TRUNCATIONS),
    ("dynatemp", "temperature"),
    *itertools.combinations(("grammar", "regex", "json_schema"), 2),
]
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# A further setting needs one of these to be on. Most are named after their method.
_NEEDS = {
    **{
        name: (method,)
        for method in ("dry", "xtc", "smoothing", "dynatemp", "muse", "mirostat", "drugs", "draft")
        for name in FIELDS
        if name.startswith(f"{method}_")
    },
    "muse_start": ("muse_ramp",),
    "muse_ramp": ("muse", "muse_start"),
    "penalty_window": _PENALTIES,
    **dict.fromkeys(("length_penalty", "length_norm", "beam_stop"), ("beams",)),
}
_OFF = {name: field.default for name, field in FIELDS.items()} | {"temperature": 0.0, "top_k": 0}


def is_on(name: str, value: object) -> bool:
    return bool(value != _OFF[name]) and not (name in ("drugs", "logit_bias") and not value)


def resolve(given: Mapping[str, object], model_defaults: Mapping[str, Any]) -> Options:
    """The caller's values, over the model's defaults, over the general ones."""
    chosen = checked_options(given)
    if "utility" in chosen:
        chosen.setdefault("rank", "mbr")
    on = {name for name, value in chosen.items() if is_on(name, value)}
    defaults = _giving_way(model_defaults, chosen, on)
    for pair in _CONFLICTS:
        for name, other in (pair, pair[::-1]):
            if name in on and other in on:
                raise DunnockError(
                    f"{name}={shown(chosen[name])} and {other}={shown(chosen[other])} conflict. "
                    "Give only one of them."
                )
            if name in on:
                defaults[other] = _OFF[other]
    if "dynatemp" in on:
        _check_dynatemp(chosen)
        defaults["temperature"] = 1.0
    options = Options(**defaults | chosen)
    _check_needs(options, chosen)
    if options.draft is not None:
        _check_draft(options, chosen)
    return options


def _giving_way(
    model_defaults: Mapping[str, Any], chosen: Mapping[str, Any], on: set[str]
) -> dict[str, Any]:
    defaults = dict(model_defaults)
    draws = bool(on.intersection(_OF_A_DRAW) - ({"top_k"} if chosen.get("top_k") == 1 else set()))
    if chosen.get("rank") == "mbr" and "beams" not in on:
        defaults["samples"], draws = _MBR_SAMPLES, True
    if draws and defaults.get("temperature") == 0:
        del defaults["temperature"]
    if draws or "temperature" in chosen:
        defaults.pop("beams", None)
    if (order := chosen.get("order")) and order != (ORDER_PRESET,):
        defaults |= {name: _OFF[name] for name in TRUNCATIONS if name not in order}
        if "temperature" not in order and defaults.get("temperature") != 0:
            defaults["temperature"] = 1.0
    return defaults


def _check_dynatemp(chosen: Mapping[str, Any]) -> None:
    low, high = chosen["dynatemp"]
    if low > high:
        raise DunnockError(f"dynatemp is (low, high), but {low:g} is above {high:g}. Swap them.")
    if "temperature" in chosen:
        raise DunnockError("dynatemp and temperature conflict. Give only one of them.")


def _check_draft(options: Options, chosen: Mapping[str, Any]) -> None:
    """No default gives way to a draft, as that would change the text."""
    if options.beams > 1 and "beams" not in chosen:
        raise DunnockError(
            f"This model searches with {options.beams} beams by default, and beams cannot be "
            "drafted. Drop draft, or set beams to 1."
        )
    for name in ("beams", "drugs"):
        if is_on(name, value := getattr(options, name)):
            raise DunnockError(
                f"{name}={shown(value)} and draft conflict, as only plain sampling can be drafted. "
                "Give only one of them."
            )


def _check_needs(options: Options, chosen: Mapping[str, Any]) -> None:
    """A method that the caller has turned off in so many words may keep its settings."""
    for name in chosen:
        methods = _NEEDS.get(name, ())
        if methods and not any(x in chosen or is_on(x, getattr(options, x)) for x in methods):
            raise DunnockError(
                f"{name} has no effect without {' or '.join(methods)}. Set that too."
            )
    for name, rank in (("utility", "mbr"), ("examples", "regex")):
        if name in chosen and options.rank != rank:
            raise DunnockError(f'{name} needs rank="{rank}", and rank is {shown(options.rank)}.')
