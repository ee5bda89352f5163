"""Attempts at building one class or function of the user's, each with its own settings."""

import contextlib
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dunnock.errors import DunnockError
from dunnock.usercode.guard import described, muted, user_code
from dunnock.usercode.importing.project import Project
from dunnock.usercode.importing.top_level import words_in
from dunnock.usercode.setting_names import is_config
from dunnock.usercode.settings.answers import Answer, Answers, Evidence, Preset, names_dtype
from dunnock.usercode.settings.arguments import Supplier
from dunnock.usercode.settings.shapes import Fit, compare

_FILLS = {"normal_", "uniform_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_"}
# `to` takes any string for a device.
_ABOUT_DTYPE = re.compile(r"torch\.dtype|device string|invalid type|'str' object.*is_floating")


@dataclass(frozen=True)
class Trial:
    preset: Preset | None
    solved: Mapping[str, Any]
    answers: dict[str, Answer]
    fit: Fit | None
    error: DunnockError | None

    @property
    def cost(self) -> float:
        return self.fit.cost if self.fit else float("inf")

    @property
    def fits(self) -> bool:
        return self.fit is not None and self.fit.fits


class _NoInitialisation(TorchFunctionMode):
    """Random weights take long to draw, on the meta device too, and are about to be replaced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        is_replaced = isinstance(target, torch.nn.Parameter) or getattr(target, "is_meta", False)
        if getattr(func, "__name__", "") in _FILLS and is_replaced:
            return target
        return func(*args, **kwargs)


class Builder:
    def __init__(self, project: Project, name: str, evidence: Evidence) -> None:
        self.project, self.name, self.evidence = project, name, evidence
        top = project.top_level()
        own_name = getattr(self.target, "__name__", name).partition(".")[0]
        configs = [n for each in top.statements if is_config(n := getattr(each, "name", ""))]
        self._trees = top.behind([own_name, name.partition(".")[0], *configs], attributes=True)
        self.words = words_in(self._trees)
        is_class = isinstance(self.target, type)
        self.uses_from_config = is_class and hasattr(self.target, "from_config")
        self._meta_works = True
        self._wants_dtypes = False

    @property
    def target(self) -> Any:
        """Looked up each time, as the files are run again when a constant changes."""
        return functools.reduce(getattr, self.name.split("."), self.project.main)

    def answers(self, preset: Preset | None, solved: Mapping[str, Any]) -> Answers:
        return Answers(self.evidence, preset, solved, self._wants_dtypes)

    def attempt(self, preset: Preset | None = None, solved: Mapping[str, Any] = {}) -> Trial:
        answers = self.answers(preset, solved)
        try:
            with muted():
                built = self.build(answers, "meta" if self._meta_works else "cpu")
            fit = compare(module_in(built, self.name), self.evidence.shapes)
        except DunnockError as error:
            if self._meta_works and "meta" in str(error.__cause__).lower():
                self._meta_works = False  # the constructor reads values, or moves its tensors
                return self.attempt(preset, solved)
            has_name = any(names_dtype(name, each.value) for name, each in answers.log.items())
            if has_name and _ABOUT_DTYPE.search(str(error.__cause__)) and not self._wants_dtypes:
                self._wants_dtypes = True  # the script turned the name into a type before this
                return self.attempt(preset, solved)
            return Trial(preset, solved, dict(answers.log), None, error)
        return Trial(preset, solved, dict(answers.log), fit, None)

    def build(self, answers: Answers, device: str, fixed: Mapping[str, object] = {}) -> Any:
        self.project.load(functools.partial(answers.constant, self.words))
        supplier, target = Supplier(self.project, answers, self._trees, self.words), self.target
        if isinstance(target, torch.nn.Module):
            return target
        with contextlib.ExitStack() as stack:
            stack.enter_context(user_code(f"Building {self.name}"))
            stack.enter_context(self.project.entered())
            if device == "meta":
                stack.enter_context(torch.device(device))
            if isinstance(target, type) or device == "meta":
                stack.enter_context(_NoInitialisation())
            try:
                if self.uses_from_config:
                    return supplier.from_config(target)
                return supplier.call(target, fixed)
            except NameError as error:
                if (cause := self.project.execution.failures.get(error.name or "")) is None:
                    raise
                raise DunnockError(
                    f"Building {self.name} failed: {described(error)}\nThat is undefined because "
                    f"of {cause}"
                ) from error


def module_in(built: object, name: str) -> torch.nn.Module:
    """A function may return the tokenizer too."""
    parts = built if isinstance(built, tuple | list) else [built]
    module = next((each for each in parts if isinstance(each, torch.nn.Module)), None)
    if module is None:
        raise DunnockError(
            f"{name} gave a {type(built).__name__}. It must give a torch.nn.Module, or one and its "
            "tokenizer."
        )
    return module
