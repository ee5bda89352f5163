"""What the user's code reads from anything that is named like a config, going by its source."""

import ast
from collections.abc import Iterable
from typing import Any, NamedTuple

from dunnock.usercode.importing.asking import REQUIRED
from dunnock.usercode.setting_names import is_config


class Reads(NamedTuple):
    names: set[str]
    by_key: bool  # whether any is read with brackets
    optional: dict[str, Any]  # those that it does without, each with its default or `REQUIRED`


def config_reads(statements: Iterable[ast.stmt]) -> Reads:
    attributes: set[str] = set()
    keys: set[str] = set()
    optional: dict[str, Any] = {}
    for node in (node for statement in statements for node in ast.walk(statement)):
        match node:
            case ast.Attribute(holder, name, ast.Load()) if _is_config(holder):
                attributes.add(name)
            case ast.Subscript(holder, ast.Constant(str(key)), ast.Load()) if _is_config(holder):
                keys.add(key)
            case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]):
                if isinstance(item, ast.Subscript) and _is_config(item.value):
                    listed = (n.value for n in ast.walk(loop.iter) if isinstance(n, ast.Constant))
                    keys |= {key for key in listed if isinstance(key, str)}
            case ast.Call(ast.Attribute(holder, "get"), [ast.Constant(str(key)), *_]):
                optional.setdefault(key, REQUIRED)
            case ast.Call(ast.Name("getattr" | "hasattr"), [holder, ast.Constant(str(key)), *rest]):
                is_literal = rest and isinstance(rest[0], ast.Constant)
                optional[key] = ast.literal_eval(rest[0]) if is_literal else REQUIRED
                attributes |= {key} if _is_config(holder) else set()
    names = (attributes | keys) - set(dir(dict))
    return Reads(names, bool(names - attributes), optional)


def _is_config(node: ast.expr) -> bool:
    name = getattr(node, "id", getattr(node, "attr", ""))
    return is_config(name) or name == "c"
