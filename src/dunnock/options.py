"""The options of a request. The command line's flags and the manual's table derive from these."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from dunnock.errors import DunnockError, shown, suggestion

SEEDS = 2**64
MOST_SAMPLES = 100_000


class Kind(Protocol):
    """What values an option takes."""

    @property
    def description(self) -> str: ...

    def accept(self, value: object) -> object:
        """The value in its plain form. Raises ValueError if it is not of this kind."""


@dataclass(frozen=True)
class Integer:
    least: int
    most: int | None = None

    @property
    def description(self) -> str:
        limit = "up" if self.most is None else f"to {self.most}"
        return f"a whole number from {self.least} {limit}"

    def accept(self, value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ValueError
        number = int(value)
        if number < self.least or (self.most is not None and number > self.most):
            raise ValueError
        return number


@dataclass(frozen=True)
class Number:
    least: float
    most: float = math.inf
    above_least: bool = False

    @property
    def description(self) -> str:
        if self.above_least:
            return f"a finite number above {self.least:g}"
        if self.most == math.inf:
            return f"a finite number from {self.least:g} up"
        return f"a number from {self.least:g} to {self.most:g}"

    def accept(self, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ValueError
        number = float(value)
        in_range = math.isfinite(number) and self.least <= number <= self.most
        if not in_range or (self.above_least and number == self.least):
            raise ValueError
        return number


class Flag:
    description = "true or false"

    def accept(self, value: object) -> bool:
        if not isinstance(value, bool):
            raise ValueError
        return value


@dataclass(frozen=True)
class Choice:
    choices: tuple[str, ...]

    @property
    def description(self) -> str:
        return "one of " + ", ".join(self.choices)

    def accept(self, value: object) -> str:
        if not isinstance(value, str) or value not in self.choices:
            raise ValueError
        return value


class Text:
    description = "text that is not empty"

    def accept(self, value: object) -> str:
        if not isinstance(value, str) or not value:
            raise ValueError
        return value


class Token:
    description = "a token's id or name"

    def accept(self, value: object) -> int | str:
        return Text().accept(value) if isinstance(value, str) else Integer(0).accept(value)


@dataclass(frozen=True)
class Several:
    each: Kind

    @property
    def description(self) -> str:
        return f"{self.each.description}, or a list of such"

    def accept(self, value: object) -> tuple[object, ...]:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            return tuple(self.each.accept(item) for item in value)
        return (self.each.accept(value),)


def checked(name: str, kind: Kind, value: object) -> Any:
    """`value` in its plain form, or an error that says what `name` takes."""
    try:
        return kind.accept(value)
    except (ValueError, OverflowError):
        raise DunnockError(f"{name} must be {kind.description}, not {shown(value)}.") from None


def _option(default: Any, kind: Kind, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "meaning": meaning})


@dataclass(frozen=True)
class Options:
    max_tokens: int = _option(256, Integer(0), "The most new tokens per sample.")
    stop: tuple[str, ...] = _option(
        (), Several(Text()), "Strings that end the text, and are left out of it."
    )
    stop_tokens: tuple[int | str, ...] = _option(
        (), Several(Token()), "Tokens that end the text, in place of the model's own."
    )
    ban_tokens: tuple[int | str, ...] = _option(
        (), Several(Token()), "Tokens that are never generated."
    )
    ignore_eos: bool = _option(False, Flag(), "Let stop tokens through like any other.")
    overflow: str = _option(
        "slide",
        Choice(("slide", "crop", "stop")),
        "At the end of the context: restart from its last half, recompute the last full window "
        "for every token, or stop.",
    )
    template: str | None = _option(
        None, Text(), "Text around {prompt}, with special tokens by name or as {id:15}."
    )
    temperature: float = _option(0.8, Number(0), "Divides the logits; 0 is greedy.")
    top_k: int = _option(50, Integer(0), "Keep the k likeliest tokens; 0 is off.")
    top_p: float = _option(
        1.0, Number(0, 1), "Keep the fewest tokens whose probability reaches p; 1 is off."
    )
    min_p: float = _option(
        0.0, Number(0, 1), "Keep tokens at least this fraction as likely as the best; 0 is off."
    )
    seed: int | None = _option(
        None, Integer(0, SEEDS - 1), "The same seed gives the same text. Drawn if absent."
    )
    samples: int = _option(1, Integer(1, MOST_SAMPLES), "Texts to draw, sharing one prefill.")
    repetition_penalty: float = _option(
        1.0,
        Number(0, above_least=True),
        "Divides the positive logits of tokens already seen, and multiplies the negative; "
        "1 is off.",
    )
    logprobs: int | None = _option(
        None, Integer(0), "Report each token's log-probability, and this many alternatives."
    )


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def checked_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Options in their plain form. None means that an option is not set."""
    for name in options:
        if name not in FIELDS:
            hint = suggestion(name, FIELDS) or f" The options are {', '.join(FIELDS)}."
            raise DunnockError(f"There is no option {shown(name)}.{hint}")
    return {
        name: checked(name, FIELDS[name].metadata["kind"], value)
        for name, value in options.items()
        if value is not None
    }


def resolve(given: Mapping[str, object], model_defaults: Mapping[str, Any]) -> Options:
    """The caller's values, over the model's defaults, over the general ones."""
    chosen = checked_options(given)
    defaults = dict(model_defaults)
    if defaults.get("temperature") == 0 and _asks_for_sampling(chosen):
        del defaults["temperature"]
    return Options(**defaults | chosen)


def _asks_for_sampling(chosen: Mapping[str, Any]) -> bool:
    """Whether greedy decoding would make one of these options pointless."""
    return bool(
        chosen.get("top_k", 0) > 1
        or chosen.get("top_p", 1) < 1
        or chosen.get("min_p", 0) > 0
        or chosen.get("samples", 1) > 1
    )
