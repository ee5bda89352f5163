"""A measurement should come out the same each time, whatever the model's own defaults."""

from collections.abc import Mapping
from typing import Any

from dunnock.options import resolve


def without_chance(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy, unless these options ask for a draw or the model searches with beams."""
    options = resolve(given, {**defaults, "temperature": 0.0})
    is_greedy = options.temperature == 0 and options.beams == 1
    return {"seed": 0, **({"temperature": 0.0} if is_greedy else {}), **given}
