"""Sets of settings that a file makes as it is imported, with each field open to correction."""

import argparse
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from dunnock.usercode.names import Role, role_of

REQUIRED: Any = object()  # in place of a default, where there is none

Ask = Callable[[str, Any, bool], Any]  # (name, value, is_derived) to the value to use


def configured(ask: Ask, make: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Stands for `Config(...)`. A dataclass's defaults are settings as its keywords are."""
    if not (isinstance(make, type) and dataclasses.is_dataclass(make)):
        return make(*arguments, **keywords)
    call = inspect.signature(make).bind_partial(*arguments, **keywords)
    for name, parameter in call.signature.parameters.items():
        value = call.arguments.get(name, parameter.default)
        if name not in keywords and isinstance(value, int | float | str | None):
            call.arguments[name] = _asked(ask, name, value)
    return make(*call.args, **call.kwargs)


def parsed(ask: Ask, parse: Callable[..., Any]) -> Any:
    """Stands for `parser.parse_args()`, whose command line was that of the training run."""
    parser = getattr(parse, "__self__", None)
    if not isinstance(parser, argparse.ArgumentParser):
        return parse()
    options: list[Any] = [*parser._actions, *parser._mutually_exclusive_groups]
    for each in options:
        each.required = False
    result = parse([])
    namespace = result[0] if isinstance(result, tuple) else result
    for name, value in vars(namespace).items():
        setattr(namespace, name, _asked(ask, name, value))
    return result


def _asked(ask: Ask, name: str, value: object) -> Any:
    is_blank = value is None and role_of(name) in (Role.VOCABULARY, Role.WIDTH, Role.LAYERS)
    return ask(name, REQUIRED if is_blank else value, False)
