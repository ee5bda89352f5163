"""From what the user named to a module that can be called."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dunnock.errors import DunnockError, shown
from dunnock.usercode.building.from_code import from_code
from dunnock.usercode.building.huggingface import from_transformers
from dunnock.usercode.building.live import from_live
from dunnock.usercode.calling.examining import examined
from dunnock.usercode.model import UserModel


def open_model(
    source: str | os.PathLike[str] | torch.nn.Module,
    *,
    code: str | None,
    settings: Mapping[str, Any],
    trust_remote_code: bool = False,
    vocabulary: Callable[[], int | None] = lambda: None,
) -> UserModel:
    """`vocabulary` gives the tokenizer's size, and is called only if nothing else says it."""
    others = {name: value for name, value in settings.items() if name != "context"}
    # The caller's random numbers, and its mode, stay as they were.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of settings and calls that are only being tried
        if isinstance(source, torch.nn.Module):
            if others:
                name = shown(next(iter(others)))
                raise DunnockError(
                    f"A live module is already built, so it takes no setting {name}."
                )
            built = from_live(source)
        elif code is None:
            built = from_transformers(source, others, trust_remote_code)
        else:
            built = from_code(source, code, settings, vocabulary)
        return examined(built, settings.get("context"))
