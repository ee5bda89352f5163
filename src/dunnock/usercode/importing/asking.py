"""Rewriting the user's source to ask for each of its constants, so that all derived ones follow.

`width = 64` becomes `width = ask("width", 64, False)`. So do the fields of a config that the file
makes as it is imported, and the options of its command line.
"""

import argparse
import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from dunnock.usercode.setting_names import Role, is_config, role_of

REQUIRED: Any = object()  # in place of a default, where there is none

Ask = Callable[[str, Any, bool], Any]  # (name, value, is_derived) to the value to use

_SETTING = "__dunnock_setting__"
_CONFIGURED = "__dunnock_configured__"
_PARSED = "__dunnock_parsed__"


def builtins_for(ask: Ask) -> dict[str, object]:
    """What the rewritten code calls."""
    return {
        _SETTING: ask,
        _CONFIGURED: functools.partial(_configured, ask),
        _PARSED: functools.partial(_parsed, ask),
    }


def make_asking(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and not (node.args or node.keywords):
            called = getattr(node.func, "attr", getattr(node.func, "id", ""))
            if called in ("parse_args", "parse_known_args"):
                node.func, node.args = ast.Name(_PARSED, ast.Load()), [node.func]
    _ask_in(tree.body)


def _ask_in(body: list[ast.stmt], *, in_constructor: bool = False) -> None:
    for statement in body:
        match statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                statement.value = _assigned(target, value, in_constructor)
            case ast.If(_, then, otherwise):
                _ask_in([*then, *otherwise], in_constructor=in_constructor)
            case ast.ClassDef(name, bases) if is_config(name) and not bases:
                # A dataclass's fields are asked for as its constructor's arguments.
                has_fields = any(isinstance(each, ast.AnnAssign) for each in statement.body)
                if not (statement.decorator_list and has_fields):
                    _ask_in(statement.body)
            case ast.FunctionDef("__init__"):
                _ask_in(statement.body, in_constructor=True)


def _assigned(target: ast.expr, value: ast.expr, in_constructor: bool) -> ast.expr:
    match target, value:
        case ast.Name(name), _ if not in_constructor:
            return _asking(name, value)
        case ast.Attribute(attr=name), _ if not _names_in(value) - {"self"}:
            return _asking(name, value)
        case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
            if not any(isinstance(each, ast.Starred) for each in (*targets, *values)):
                pairs = zip(targets, values, strict=True)
                values[:] = [_assigned(*pair, in_constructor) for pair in pairs]
    return value


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _asking(name: str, value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Dict):
        value.values = [
            _asking(key.value, each)
            if isinstance(key, ast.Constant) and isinstance(key.value, str)
            else each
            for key, each in zip(value.keys, value.values, strict=True)
        ]
        return value
    if isinstance(value, ast.Call):
        called = ast.unparse(value.func).rpartition(".")[2]
        is_record = called in ("dict", "SimpleNamespace", "Namespace") or is_config(called)
        if is_record and (value.keywords or called[:1].isupper()):
            for keyword in value.keywords:
                if keyword.arg:
                    keyword.value = _asking(keyword.arg, keyword.value)
            value.func, value.args = ast.Name(_CONFIGURED, ast.Load()), [value.func, *value.args]
            return value
    arguments = [ast.Constant(name), value, ast.Constant(bool(_names_in(value)))]
    return ast.copy_location(ast.Call(ast.Name(_SETTING, ast.Load()), arguments, []), value)


def _configured(ask: Ask, make: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Stands for `Config(...)`. A dataclass's defaults are settings as its keywords are."""
    if not (isinstance(make, type) and dataclasses.is_dataclass(make)):
        return make(*arguments, **keywords)
    call = inspect.signature(make).bind_partial(*arguments, **keywords)
    for name, parameter in call.signature.parameters.items():
        value = call.arguments.get(name, parameter.default)
        if name not in keywords and isinstance(value, int | float | str | None):
            call.arguments[name] = _asked(ask, name, value)
    return make(*call.args, **call.kwargs)


def _parsed(ask: Ask, parse: Callable[..., Any]) -> Any:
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
