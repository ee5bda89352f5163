"""RoPE's frequencies, and the ways in which Hugging Face configs rescale them."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnock.errors import listed, shown
from dunnock.families.settings import Settings
from dunnock.options import Flag, Kind, Number, checked
from dunnock.plan import Rotary, rotary

Frequencies = NDArray[np.floating[Any]]
_LARGEST_HEAD = 1 << 17  # as for the inputs of a matrix
# Far past any model's, yet such that no step on the way to a frequency overflows.
ROPE_SETTING = Number(1e-6, 1e15)
_WEIGHT = Number(0, 1e15)


def frequencies(size: int, base: float) -> Frequencies:
    """Rounded at the same steps as in PyTorch: position 8,000 magnifies the last bit."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return 1 / (base ** exponents.astype(np.float64)).astype(np.float32)


class _Scaling:
    """The `rope_scaling` or `rope_parameters` of a config."""

    def __init__(self, settings: Settings, head_size: int, context: int) -> None:
        old, new = settings.get("rope_scaling"), settings.get("rope_parameters")
        # The two names mean the same, so overriding either replaces both.
        if settings.is_overridden("rope_parameters"):
            old = None
        elif settings.is_overridden("rope_scaling"):
            old = old or {"rope_type": "default"}
        elif old and new and old != new:
            settings.assume("rope_scaling is applied, at the base that rope_parameters gives.")
        for each in (old, new):
            settings.require(
                not each or isinstance(each, dict), "RoPE's settings are not an object"
            )
        self.settings, self.head_size, self.context = settings, head_size, context
        self.unread: dict[str, Any] = dict(old or new or {})
        self.base = settings.get("rope_theta", ROPE_SETTING)
        if self.unread.get("rope_theta") is None:
            self.unread["rope_theta"] = (new or {}).get("rope_theta")
        recorded_base = self.take("rope_theta")
        if not (self.base and settings.is_overridden("rope_theta")):
            self.base = settings.used["rope_theta"] = recorded_base or self.base or 10000.0
        self.plain = frequencies(head_size, self.base)

    def take(self, name: str, default: Any = None, kind: Kind = ROPE_SETTING) -> Any:
        value = self.unread.pop(name, None)
        return default if value is None else checked(f"RoPE's setting {name}", kind, value)

    def need(self, name: str) -> float:
        value = self.take(name)
        self.settings.require(value is not None, f"its RoPE scaling has no {name}")
        return float(value)

    def original_context(self) -> float:
        name = "original_max_position_embeddings"
        inner = self.take(name, self.context)
        return float(self.settings.optional_size(name) or inner)


def _linear(scaling: _Scaling) -> tuple[Frequencies, float]:
    scaling.original_context()
    return scaling.plain / scaling.need("factor"), 1.0


def _dynamic(scaling: _Scaling) -> tuple[Frequencies, float]:
    """This changes nothing until a text outgrows the context, which here it never does."""
    scaling.original_context()
    scaling.need("factor")
    scaling.settings.require(
        scaling.settings.used["context"] <= scaling.context,
        "dynamic RoPE scaling cannot be cached past max_position_embeddings; lower the context",
    )
    return scaling.plain, 1.0


def _llama3(scaling: _Scaling) -> tuple[Frequencies, float]:
    """Slow pairs are stretched and fast ones kept, with a ramp between."""
    low, high = scaling.need("low_freq_factor"), scaling.need("high_freq_factor")
    turns = scaling.original_context() / (2 * math.pi / scaling.plain)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else turns >= low
    return (1 - kept) * scaling.plain / scaling.need("factor") + kept * scaling.plain, 1.0


def _yarn(scaling: _Scaling) -> tuple[Frequencies, float]:
    """Likewise, with the ramp over pair numbers, and with longer queries and keys."""
    original, size = scaling.original_context(), scaling.head_size
    factor = scaling.take("factor", scaling.context / original)
    scaling.settings.require(scaling.base > 1, "YaRN needs a rope_theta above 1")

    def pair_that_makes(turns: float) -> float:
        period = min(original / (turns * 2 * math.pi), sys.float_info.max)
        return size * math.log(period) / (2 * math.log(scaling.base))

    first = pair_that_makes(scaling.take("beta_fast", kind=_WEIGHT) or 32)
    last = pair_that_makes(scaling.take("beta_slow", kind=_WEIGHT) or 1)
    if scaling.take("truncate", True, Flag()):
        first, last = math.floor(first), math.ceil(last)
    first, last = float(max(first, 0)), float(min(last, size - 1))
    stretched = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0

    top, bottom = (scaling.take(name, kind=_WEIGHT) for name in ("mscale", "mscale_all_dim"))
    scale = magnitude(top) / magnitude(bottom) if top and bottom else magnitude(1)
    blended = scaling.plain / factor * stretched + scaling.plain * (1 - stretched)
    return blended, scaling.take("attention_factor", scale)


_SCALINGS: dict[str, Callable[[_Scaling], tuple[Frequencies, float]]] = {
    "default": lambda scaling: (scaling.plain, 1.0),
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}


def configured_rotary(settings: Settings, head_size: int, recorded_context: int) -> Rotary:
    settings.require(head_size % 2 == 0, f"RoPE cannot pair up heads of {head_size}")
    settings.require(head_size <= _LARGEST_HEAD, f"its heads are {head_size:,} wide")
    scaling = _Scaling(settings, head_size, recorded_context)
    older_name = scaling.unread.pop("type", "default")
    name = scaling.unread.pop("rope_type", older_name)
    settings.require(
        isinstance(name, str) and name in _SCALINGS,
        f"its RoPE scaling is {shown(name)}, and Dunnock knows {listed(_SCALINGS)}",
    )
    scaled, magnitude = _SCALINGS[name](scaling)
    if scaling.unread.get("partial_rotary_factor") == 1:
        del scaling.unread["partial_rotary_factor"]
    unknown = [key for key, value in scaling.unread.items() if value is not None]
    settings.require(
        not unknown,
        f"its {name} RoPE scaling has {listed(unknown)}, which Dunnock does not know. If that "
        "changes nothing, remove it from config.json",
    )
    return rotary(scaled, adjacent=False, scale=magnitude)
