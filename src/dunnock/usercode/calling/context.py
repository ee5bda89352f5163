"""The longest text that a module was made for."""

import bisect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from dunnock.errors import DunnockError
from dunnock.usercode.calling.prober import Prober
from dunnock.usercode.setting_names import Role, role_of

_MOST_WORK = 5e9  # parameters times positions, for a run that only checks a length
_LONGEST_CHECKED = 1025


def _lengths(values: Mapping[str, Any]) -> Iterator[int]:
    for name, value in values.items():
        is_length = isinstance(name, str) and type(value) is int and value > 1
        if is_length and role_of(name) is Role.CONTEXT and "cached" not in name:
            yield value


def stated_context(module: torch.nn.Module, *settings: Mapping[str, Any]) -> int | None:
    """The first that the settings name, or else the module, its config or one of its layers."""
    holders = list(settings)
    for part in module.modules():
        configs = (vars(part).get(name) for name in ("config", "cfg", "args", "params"))
        holders += [
            vars(part),
            *(c if isinstance(c, dict) else getattr(c, "__dict__", {}) for c in configs),
        ]
    return next((length for each in holders for length in _lengths(each)), None)


def _table_lengths(module: torch.nn.Module) -> list[int]:
    """The sizes of what could be a table of positions or a mask."""
    tables = [each for part in module.modules() for each in vars(part).values()]
    tables += module.buffers()
    tables += [each.weight for each in module.modules() if isinstance(each, torch.nn.Embedding)]
    tables += [each for name, each in module.named_parameters() if "pos" in name.lower()]
    shapes = [each.shape for each in tables if isinstance(each, torch.Tensor) and each.dim() > 1]
    return sorted({next((size for size in shape if size > 1), 1) for shape in shapes} - {1})


def checked_context(
    prober: Prober,
    logits: Callable[[torch.Tensor], torch.Tensor],
    stated: int | None,
    *,
    is_given: bool,
    is_recurrent: bool,
) -> tuple[int | None, list[str]]:
    size = sum(each.numel() for each in prober.module.parameters())
    longest = min(_LONGEST_CHECKED, _MOST_WORK // max(size, 1))
    tables = _table_lengths(prober.module)

    def fails(length: int) -> bool:
        try:
            prober.run(logits, prober.ids(length))
        except DunnockError:
            return True
        return False

    def limit(below: int) -> int:
        """The longest that runs, given one that does not."""
        for length in reversed([each for each in tables if each < below]):
            if not fails(length) and fails(length + 1):
                return length
        return bisect.bisect_left(range(8, below), True, key=fails) + 7

    if stated and stated < longest and fails(stated):
        most = limit(stated)
        if is_given:
            raise DunnockError(
                f"The context cannot be {stated}: the model fails past {most} tokens. Pass "
                f"--set context={most} or less."
            )
        return most, [f"The model states a context of {stated}, but fails past {most} tokens."]
    if stated and (is_given or not is_recurrent or stated >= longest or fails(stated + 1)):
        return stated, []
    if is_recurrent:  # the length of its training sequences is no limit
        return None, []
    cheap = [length for length in tables if length < longest]
    if cheap and fails(cheap[-1] + 1):
        return limit(cheap[-1] + 1), []
    return _position_table(prober.module), []


def _position_table(module: torch.nn.Module) -> int | None:
    """By name, for a table that is too long to run past."""
    for name, each in (*module.named_parameters(), *module.named_buffers()):
        words = set(name.lower().replace("_", ".").split("."))
        is_named_so = words & {"wpe", "pos", "position", "positions", "pe", "tril"}
        is_other = words & {"rel", "relative", "ffn", "ff", "wise", "conv"}
        if each.dim() > 1 and is_named_so and not is_other:
            return next((int(size) for size in each.shape if size > 1), None)
    return None
