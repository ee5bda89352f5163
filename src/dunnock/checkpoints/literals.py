"""Settings in a `config.py`, read as literals. The file is parsed, never run."""

import ast
import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dunnock.files import read_bytes

Group = dict[str, Any]
_Groups = dict[str, Group]  # by the name that holds them; "" is the module or class itself
_OUTER = "<outer>"
_UNKNOWN = ...  # a singleton, so that it survives copying
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_LARGEST = 2**63


def groups_in(path: Path) -> list[Group]:
    """Each set of values that belong together: the module's, a class's, a dict's or a call's.

    A branch of an `if` cannot be decided without running it, so each gives groups of its own.
    """
    try:
        return list(_groups(ast.parse(read_bytes(path)).body, {"": {}}, {}))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last is deep nesting too
        return []  # it may be no config at all, and a setting that is needed will be asked for


def _groups(body: list[ast.stmt], groups: _Groups, outer: Group) -> Iterator[Group]:
    """`outer` holds the names of the scopes around this one."""
    groups[_OUTER] = outer
    for statement in body:
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    _assign(target, value, groups)
            case ast.AnnAssign(target, _, ast.expr() as annotated):
                _assign(target, annotated, groups)
            case ast.AugAssign(target):
                _assign(target, statement, groups)
            case ast.ClassDef(body=inner) | ast.FunctionDef(body=inner):
                yield from _groups(inner, {"": {}}, outer | groups[""])
            case ast.Return(ast.expr() as returned):
                yield _members(returned, groups)
            case ast.If(_, then, otherwise):
                for branch in filter(None, (then, otherwise)):
                    yield from _groups(branch, copy.deepcopy(groups), outer)
    del groups[_OUTER]
    for group in groups.values():
        yield {name: value for name, value in group.items() if value is not _UNKNOWN}


def _assign(target: ast.expr, value: ast.AST, groups: _Groups) -> None:
    match target:
        case ast.Name(name):
            groups[""][name] = _literal(value, groups)
            groups[name] = _members(value, groups)
        case ast.Attribute(ast.Name(holder), name):
            groups.setdefault(holder, {})[name] = _literal(value, groups)
        case ast.Subscript(ast.Name(holder), ast.Constant(str(key))):
            groups.setdefault(holder, {})[key] = _literal(value, groups)


def _members(node: ast.AST, groups: _Groups) -> Group:
    pairs: list[tuple[object, ast.expr]] = []
    if isinstance(node, ast.Name):
        return dict(groups.get(node.id, {}))
    if isinstance(node, ast.Dict):
        keys = (key and _literal(key, groups) for key in node.keys)
        pairs = list(zip(keys, node.values, strict=True))
    elif isinstance(node, ast.Call):
        pairs = [*((None, each) for each in node.args), *((k.arg, k.value) for k in node.keywords)]
    members: Group = {}
    for key, value in pairs:
        if key is None:  # spread with **, or passed whole
            members |= _members(value, groups)
        elif isinstance(key, str):
            members[key] = _literal(value, groups)
    return members


def _literal(node: ast.AST, groups: _Groups) -> object:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return (groups[_OUTER] | groups[""]).get(name, _UNKNOWN)
        case ast.List(items):
            values = [_literal(each, groups) for each in items]
            return values if values and _UNKNOWN not in values else _UNKNOWN
        case ast.UnaryOp(ast.USub(), operand):
            return _worked_out(operator.sub, 0, _literal(operand, groups))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            operands = _literal(left, groups), _literal(right, groups)
            return _worked_out(_OPERATORS[type(sign)], *operands)
    return _UNKNOWN


def _worked_out(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> object:
    """Only numbers, and only small ones, so that no file can take long to read."""
    if {type(left), type(right)} <= {int, float} and (operation is not operator.pow or right < 64):
        with contextlib.suppress(ArithmeticError):
            result = operation(left, right)
            if isinstance(result, int | float) and abs(result) < _LARGEST:
                return result
    return _UNKNOWN
