"""What the user says of which model is meant."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.errors import DunnockError, shown
from dunnock.options import Flag, checked


@dataclass(frozen=True)
class Source:
    model: Any  # a path, a hub name or a live module
    tokenizer: object
    code: str | None
    settings: Mapping[str, object]
    trust_remote_code: bool

    @property
    def is_live(self) -> bool:
        torch = sys.modules.get("torch")  # whoever holds a module has imported it
        return torch is not None and isinstance(self.model, torch.nn.Module)


def checked_source(
    model: object,
    tokenizer: object = None,
    code: object = None,
    settings: object = None,
    trust_remote_code: object = False,
) -> Source:
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise DunnockError(f"settings must map names to values, not be {shown(settings)}.")
    code = os.fspath(code) if isinstance(code, os.PathLike) else code
    if code is not None and (not isinstance(code, str) or not code):
        raise DunnockError(
            'code must be text, such as "model.py", "model.py:GPT" or "package.module:GPT", not '
            f"{shown(code)}. A module that is already built goes in place of the path."
        )
    trusted = checked("trust_remote_code", Flag(), trust_remote_code)
    source = Source(model, tokenizer, code, settings, trusted)
    if source.is_live and code is not None:
        raise DunnockError("A live module is already built, so it takes no code. Drop one of them.")
    if not source.is_live and (not isinstance(model, str | os.PathLike) or model == ""):
        raise DunnockError(
            f"The model must be a path, a hub name or a torch.nn.Module, not {shown(model)}."
        )
    return source
