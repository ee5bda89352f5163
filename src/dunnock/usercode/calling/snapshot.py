"""Modules that keep something on themselves from one call to the next."""

import copy
from typing import Any

import torch

from dunnock.usercode.libraries import is_users

_PYTORCHS = vars(torch.nn.Module()).keys() - {"_buffers"}


class Snapshot:
    """A module's attributes and buffers as they were before it first ran."""

    def __init__(self, module: torch.nn.Module) -> None:
        # By the id of each tensor: the tensor, its count of writes, and a copy.
        self._tensors: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}
        self._saved = [(part, self._copied(_own(part))) for part in module.modules()]

    def restore(self) -> None:
        for part, saved in self._saved:
            for name in _own(part).keys() - saved.keys():
                del vars(part)[name]
            vars(part).update(self._copied(saved))

    def _copied(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, torch.Tensor):
            if isinstance(value, torch.nn.Parameter) or value.is_inference():
                return value
            if id(value) not in self._tensors:
                self._tensors[id(value)] = value, value._version, value.clone()
            _, version, pristine = self._tensors[id(value)]
            return value if value._version == version else pristine.clone()
        if depth > 4:
            return value
        if type(value) in (list, tuple):
            return type(value)(self._copied(each, depth + 1) for each in value)
        if type(value) is dict:
            return {key: self._copied(each, depth + 1) for key, each in value.items()}
        if _is_cache(value):
            twin = copy.copy(value)
            vars(twin).update(self._copied(vars(value), depth + 1))
            return twin
        return value


def _own(part: torch.nn.Module) -> dict[str, Any]:
    if isinstance(part, torch.nn.RNNBase):  # its attributes track its weights
        return {}
    return {name: value for name, value in vars(part).items() if name not in _PYTORCHS}


def _is_cache(value: object) -> bool:
    code = getattr(type(value).__init__, "__code__", None)
    is_named_so = any(word in type(value).__name__.lower() for word in ("cache", "state", "memory"))
    if not is_named_so or isinstance(value, torch.nn.Module) or not hasattr(value, "__dict__"):
        return False
    return code is not None and (code.co_filename.startswith("<") or is_users(code.co_filename))
