"""A module that `torch.save(model)` wrote whole, with every setting in its attributes."""

import argparse
import functools
import types
from typing import Any

import torch

from dunnock.checkpoints import Checkpoint
from dunnock.usercode.importing.project import Project

_PLAIN = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "builtins.set": set,
    "builtins.dict": dict,
    "builtins.list": list,
}


def unpickle(checkpoint: Checkpoint, project: Project) -> torch.nn.Module | None:
    """The file may name only PyTorch's layers and the user's own classes.

    Otherwise this gives None, and the module is built anew like any other.
    """
    name = (checkpoint.module_class or "").rpartition(".")[2]
    if project.entry not in (None, name):
        return None
    try:
        wanted = torch.serialization.get_unsafe_globals_in_checkpoint(checkpoint.path)
        allowed: list[Any] = [(_resolved(each, project), each) for each in wanted]
        with torch.serialization.safe_globals(allowed):
            content = torch.load(checkpoint.path, map_location="cpu", weights_only=True)
    except Exception:  # PyTorch's restricted reader refuses in many ways
        return None
    entries = [content.get("model"), *content.values()] if isinstance(content, dict) else [content]
    modules = (each for each in entries if isinstance(each, torch.nn.Module))
    return next((each for each in modules if type(each).__name__ == name), None)  # and no loss


def _resolved(full_name: str, project: Project) -> object:
    if full_name in _PLAIN:
        return _PLAIN[full_name]
    if full_name.startswith(("torch.nn.modules.", "torch.nn.functional.", "torch._C._nn.")):
        found = functools.reduce(getattr, full_name.split(".")[1:], torch)
        is_layer = isinstance(found, type) and issubclass(found, torch.nn.Module)
        if is_layer or getattr(torch.nn.functional, found.__name__, None) is found:
            return found
        raise LookupError(full_name)
    # It was `__main__` when it was saved, or has moved since.
    holder, _, name = full_name.rpartition(".")
    for module in (project.modules.get(holder), project.main, *project.modules.values()):
        kind = getattr(module, name, None)
        if isinstance(kind, type) and kind.__module__ in project.modules:
            return kind
    raise LookupError(full_name)
