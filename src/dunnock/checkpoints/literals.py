"""Settings in a `config.py`, read as literals. The file is parsed, never run."""

import ast
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dunnock.files import read_bytes

Group = dict[str, Any]
_Groups = dict[str, Group]  # by the name that holds them; "" is the module or class itself
_OUTER = "<outer>"
_UNKNOWN = ...  # a singleton, so that it survives copying


def groups_in(path: Path) -> list[Group]:
    """Each set of values that belong together: the module's, a class's, a dict's or a call's.

    A branch of an `if` cannot be decided without running it, so each gives groups of its own.
    """
    try:
        return list(_groups(ast.parse(read_bytes(path)).body, {"": {}}, {}))
    except (SyntaxError, ValueError, RecursionError):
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
    if isinstance(node, ast.Name):
        return (groups[_OUTER] | groups[""]).get(node.id, _UNKNOWN)
    return node.value if isinstance(node, ast.Constant) else _UNKNOWN
