"""Where each setting that the code asks for gets its value."""

import contextlib
import enum
import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dunnock.usercode.importing.asking import REQUIRED
from dunnock.usercode.model import ASSUMED_CONTEXT
from dunnock.usercode.setting_names import (
    Role,
    is_for_training,
    is_switch,
    plain,
    role_of,
    same_setting,
)
from dunnock.usercode.settings.shapes import Shapes, list_lengths

_SCALARS = (bool, int, float, str, type(None))
_SIZES = (Role.VOCABULARY, Role.WIDTH, Role.LAYERS, Role.HEADS)
_FLOAT_TYPE = re.compile(r"(torch\.)?(b?float(16|32)?|fp(16|32)|bf16|half)")


class Origin(enum.Enum):
    GIVEN = enum.auto()
    RECORDED = enum.auto()
    SIBLING = enum.auto()
    CONSTANT = enum.auto()
    DERIVED = enum.auto()  # a constant that the code works out from others
    DEFAULT = enum.auto()
    GUESS = enum.auto()  # only there so that the constructor runs
    SOLVED = enum.auto()  # chosen to make the shapes fit


@dataclass(frozen=True)
class Answer:
    value: Any
    origin: Origin
    key: str | None = None  # its name where it came from
    is_firm: bool = False  # if the shapes disagree, that is an error

    @property
    def is_literal(self) -> bool:
        """Whether the user could type it."""
        return isinstance(self.value, int | float | str | list)


@dataclass(frozen=True)
class Preset:
    """Settings that belong together, found in a file near the model."""

    file: Path | None
    values: Mapping[str, Any]


@dataclass
class Evidence:
    given: Mapping[str, object]
    recorded: Mapping[str, Any]
    shapes: Shapes
    tokenizer_size: Callable[[], int | None]
    objects: dict[tuple[type, str], object] = field(default_factory=dict)  # rebuilt from records

    @functools.cached_property
    def vocabulary(self) -> int | None:
        return self.tokenizer_size()

    def guess(self, name: str) -> Any:
        """A first value, which the shapes will correct or show to be unknown."""
        if name.lower().endswith("dtype"):
            return "float32"
        role = role_of(name)
        matrices = [shape for shape in self.shapes.values() if len(shape) == 2] or [(8, 8)]
        embeddings = [
            shape
            for key, shape in self.shapes.items()
            if len(shape) == 2 and ("emb" in key.lower() or "wte" in key) and "pos" not in key
        ]
        rows, width = (embeddings or matrices)[0]
        if not embeddings:
            width = Counter(size for shape in matrices for size in shape).most_common(1)[0][0]
        if role is Role.VOCABULARY:
            return self.vocabulary or rows
        if role is Role.LAYERS:
            return next(iter(list_lengths(self.shapes).values()), 1)
        if role is Role.CONTEXT:
            return ASSUMED_CONTEXT
        if role in (Role.WIDTH, Role.INNER, Role.HEAD_SIZE):
            return width
        if role is Role.DROPOUT or (role is None and is_for_training(name)):
            return 0.0 if role else 1
        if role is Role.BIAS or is_switch(name):
            return False
        if role in (Role.HEADS, Role.KV_HEADS, Role.CHOSEN_EXPERTS) or "pad" in name.lower():
            return 1
        return 2


@dataclass
class Answers:
    """Serves one attempt at building the module, and remembers what was asked."""

    evidence: Evidence
    preset: Preset | None = None
    solved: Mapping[str, Any] = field(default_factory=dict)
    wants_dtypes: bool = False  # as objects, where a file can only hold their names
    log: dict[str, Answer] = field(default_factory=dict)

    def ask(self, name: str, default: Any = REQUIRED, origin: Origin = Origin.DEFAULT) -> Any:
        if role_of(name) is Role.DEVICE:
            self.log[name] = Answer("cpu", Origin.DERIVED, name, is_firm=True)
            return torch.device("cpu") if isinstance(default, torch.device) else "cpu"
        if role_of(name) in _SIZES and origin is Origin.DEFAULT and _is_blank(default):
            default = REQUIRED
        answer = self.known(name, origin)
        if name in self.solved:
            answer = Answer(self.solved[name], Origin.SOLVED)
        elif answer is None and default is not REQUIRED:
            answer = Answer(default, origin)
        elif answer is None:
            answer = Answer(self.evidence.guess(name), Origin.GUESS)
        else:
            value = _like(
                1 if role_of(name) in _SIZES and default is REQUIRED else default, answer.value
            )
            answer = Answer(value, answer.origin, answer.key, answer.is_firm)
        if self.wants_dtypes and names_dtype(name, answer.value):
            answer = Answer(torch.float32, answer.origin, answer.key, answer.is_firm)
        self.log[name] = answer
        return answer.value

    def known(self, name: str, asker: Origin = Origin.DEFAULT) -> Answer | None:
        given = {key: value for key, value in self.evidence.given.items() if key != "context"}
        for values, origin in ((given, Origin.GIVEN), (self.evidence.recorded, Origin.RECORDED)):
            if (key := _key_for(name, values)) is not None:
                # A synonym may be a false friend, and a vocabulary is often padded after saving.
                exact = plain(key) == plain(name)
                padded = origin is Origin.RECORDED and role_of(name) is Role.VOCABULARY
                if exact or asker is not Origin.DERIVED:
                    return Answer(values[key], origin, key, is_firm=exact and not padded)
        if role_of(name) is Role.CONTEXT and "context" in self.evidence.given:
            return Answer(self.evidence.given["context"], Origin.GIVEN, "context")
        # Another script's constants say nothing of this file's.
        is_script = self.preset and self.preset.file and self.preset.file.suffix == ".py"
        applies = asker is Origin.DEFAULT or (asker is Origin.CONSTANT and not is_script)
        if self.preset and applies and (key := _key_for(name, self.preset.values)) is not None:
            return Answer(self.preset.values[key], Origin.SIBLING, key)
        return None

    def constant(self, words: set[str], name: str, value: Any, is_derived: bool) -> Any:
        """Only those that the model reads are settings."""
        if name not in words or not (value is REQUIRED or isinstance(value, (*_SCALARS, list))):
            return self.evidence.guess(name) if value is REQUIRED else value
        return self.ask(name, value, Origin.DERIVED if is_derived else Origin.CONSTANT)


def names_dtype(name: str, value: object) -> bool:
    is_named_so = "type" in name.lower() or "precision" in name.lower()
    return is_named_so and isinstance(value, str) and bool(_FLOAT_TYPE.fullmatch(value))


def _is_blank(default: object) -> bool:
    return default is None or (type(default) is int and default <= 0)


def _key_for(name: str, values: Mapping[str, Any]) -> str | None:
    if name in values and not (role_of(name) in _SIZES and _is_blank(values[name])):
        return name
    numbers = [k for k, v in values.items() if isinstance(v, int | float) and v != -1]
    words = [key for key, value in values.items() if isinstance(value, str | list)]
    alike = (key for key in (*numbers, *words) if plain(key) == plain(name))
    return next(alike, None) or next((key for key in numbers if same_setting(key, name)), None)


def _like(default: Any, value: Any) -> Any:
    """A value from a file, as the kind of object that the code expects."""
    if isinstance(default, torch.dtype):
        return torch.float32
    if isinstance(default, tuple) and isinstance(value, list):
        return tuple(value)
    with contextlib.suppress(ValueError, AttributeError):
        if isinstance(default, enum.Enum):
            return type(default)(value)
        if isinstance(value, str) and isinstance(default, float):  # as PyYAML gave it 1e-5
            return float(value)
        if isinstance(value, str) and value.startswith("torch.") and not isinstance(default, str):
            leaf = value.rpartition(".")[2]
            if isinstance(getattr(torch, leaf, None), torch.dtype):
                return torch.float32
            return getattr(torch.nn, leaf, None) or getattr(torch.nn.functional, leaf)
    if type(default) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if type(default) is int and isinstance(value, str) and value.isdecimal():
        return int(value)
    return value
