"""Arguments that were objects in training, and of which a file holds only a description."""

from collections.abc import Iterable
from typing import Any

import torch

_CLASS_KEYS = ("class_path", "_target_")  # as LightningCLI and Hydra write them


def class_named_by(value: object) -> str | None:
    if not isinstance(value, dict):
        return None
    names = (getattr(value, "class_name", None), *map(value.get, _CLASS_KEYS))
    return next((each.rpartition(".")[2] for each in names if isinstance(each, str)), None)


def rebuilt(value: Any, classes: Iterable[type], made: dict[tuple[type, str], object]) -> Any:
    """Only as one of the user's own `classes`. `made` spares each trial a tokenizer's download."""
    name = class_named_by(value)
    if (kind := next((each for each in classes if each.__name__ == name), None)) is None:
        return value
    is_module = issubclass(kind, torch.nn.Module)
    if not value.keys() & set(_CLASS_KEYS):  # it was pickled
        if is_module or issubclass(kind, dict) or not kind.__dictoffset__:
            return value
        instance: object = object.__new__(kind)
        vars(instance).update(value)
        return instance
    given = value.get("init_args", {}) if "class_path" in value else value
    arguments = {k: rebuilt(v, classes, made) for k, v in given.items() if not k.startswith("_")}
    if is_module:
        return kind(**arguments)
    if (key := (kind, repr(value))) not in made:
        made[key] = kind(**arguments)
    return made[key]
