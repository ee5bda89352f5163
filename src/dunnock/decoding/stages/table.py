"""Every stage, in the default order, and which of them a call runs.

To add a sampler, give it an option, write a function of (candidates, turn), or a `Stateful` class
if it must remember the text, and enter that here under the option's name.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dunnock.decoding.stages import repetition, shaping, truncation
from dunnock.decoding.stages.mirostat import Mirostat
from dunnock.decoding.stages.processors import Processors
from dunnock.decoding.stages.stage import Function, Stateful
from dunnock.errors import DunnockError, shown, suggestion
from dunnock.notices import notice
from dunnock.options import ORDER_PRESET, Options, is_on


class Entry(NamedTuple):
    stage: Function | type[Stateful]
    needs_draw: bool = True  # if so, greedy decoding and beams go without it
    switches: tuple[str, ...] = ()  # the options that turn it on, if not the one of its name


STAGES = {
    "logit_bias": Entry(shaping.logit_bias, needs_draw=False),
    "penalties": Entry(
        repetition.Penalties,
        needs_draw=False,
        switches=("repetition_penalty", "frequency_penalty", "presence_penalty"),
    ),
    "dry": Entry(repetition.Dry, needs_draw=False),
    "no_repeat_ngram": Entry(repetition.NoRepeatNgram, needs_draw=False),
    "processors": Entry(Processors, needs_draw=False),
    "top_n_sigma": Entry(truncation.top_n_sigma),
    "temperature": Entry(shaping.temperature, switches=("dynatemp", "temperature")),
    "muse": Entry(shaping.muse, switches=("muse", "muse_start")),
    "smoothing": Entry(shaping.smoothing),
    "top_k": Entry(truncation.top_k),
    "tail_free": Entry(truncation.tail_free),
    "top_p": Entry(truncation.top_p),
    "min_p": Entry(truncation.min_p),
    "typical_p": Entry(truncation.typical_p),
    "epsilon_cutoff": Entry(truncation.epsilon_cutoff),
    "eta_cutoff": Entry(truncation.eta_cutoff),
    "xtc": Entry(truncation.xtc),
    "mirostat": Entry(Mirostat),
}

# These never change which token is best, and are often on by default, so greedy says nothing.
_USUAL = ("temperature", "top_k", "top_p", "min_p")


def stages_in_force(options: Options, *, has_bias: bool) -> list[str]:
    """The names of those that run, in order."""
    on = [name for name in STAGES if (has_bias if name == "logit_bias" else _set(name, options))]
    idle = [name for name in on if options.temperature == 0 and STAGES[name].needs_draw]
    running = [name for name in on if name not in idle]
    order = _order(options.order)
    for name in running:
        if name not in order:
            cause = ", ".join(_set(name, options)) or name
            raise DunnockError(
                f"order leaves out {name}, which is on ({cause}). Add it, or turn it off."
            )
    if unusual := [name for name in idle if name not in _USUAL]:
        notice(
            f"Temperature 0 takes the best token and draws nothing, so it ignores "
            f"{', '.join(unusual)}."
        )
    return [name for name in order if name in running]


def _set(name: str, options: Options) -> list[str]:
    """The options that have turned this stage on, as a message shows them."""
    values = {option: getattr(options, option) for option in STAGES[name].switches or (name,)}
    return [
        f"{option}={shown(value)}"
        for option, value in values.items()
        if (value != 1 if option == "temperature" else is_on(option, value))
    ]


def _order(names: Sequence[str]) -> list[str]:
    if list(names) == [ORDER_PRESET]:
        order = _moved(list(STAGES), ["typical_p"], before="top_p")
        return _moved(order, ["temperature", "muse", "smoothing"], before="mirostat")
    for index, name in enumerate(names):
        if name == ORDER_PRESET:
            raise DunnockError(f"In order, {ORDER_PRESET} is a whole order. Give it alone.")
        if name not in STAGES:
            raise DunnockError(
                f"In order, {shown(name)} is not a stage.{_hint(name)} "
                f"The stages are {', '.join(STAGES)}, and the preset is {ORDER_PRESET}."
            )
        if name in names[:index]:
            raise DunnockError(f"order has {name} twice. Give each stage once.")
    return list(names or STAGES)


def _moved(order: list[str], names: list[str], *, before: str) -> list[str]:
    rest = [name for name in order if name not in names]
    place = rest.index(before)
    return [*rest[:place], *names, *rest[place:]]


def _hint(unknown: str) -> str:
    for name, entry in STAGES.items():
        if unknown in entry.switches:
            return f" It is part of {name}."
    return suggestion(unknown, [*STAGES, ORDER_PRESET])
