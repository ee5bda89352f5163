"""Changes made to the user's source as it is imported. The files themselves are never touched.

The code is moved to the CPU and to float32, is not compiled, and asks for each of its constants,
so that whatever is derived from a constant follows it.
"""

import ast
import re
from typing import Any

import torch

from dunnock.usercode.names import is_config

SETTING = "__dunnock_setting__"  # (name, value, is_derived) to the value to use
CONFIGURED = "__dunnock_configured__"
PARSED = "__dunnock_parsed__"
_UNCOMPILED = "__dunnock_uncompiled__"
_MODULE = "__dunnock_module__"
_WIDENED = "__dunnock_widened__"

_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")
_REPLACED = {
    **dict.fromkeys(("torch.compile", "torch.compiler.compile", "torch.jit.trace"), _UNCOMPILED),
    **dict.fromkeys(("torch.jit.script", "torch.jit.script_method"), _UNCOMPILED),
    "torch.jit.ScriptModule": _MODULE,
}
_NARROW = {"torch.bfloat16", "torch.float16", "torch.half"}


def _uncompiled(target: Any = None, *_: object, **__: object) -> Any:
    return _uncompiled if target is None else target


def _widened(value: object) -> object:
    return torch.float32 if value is torch.bfloat16 or value is torch.float16 else value


HELPERS = {_UNCOMPILED: _uncompiled, _MODULE: torch.nn.Module, _WIDENED: _widened}


def rewrite(tree: ast.Module) -> ast.Module:
    _Portable(_aliases(tree)).visit(tree)
    _ask_in(tree.body)
    return ast.fix_missing_locations(tree)


def _aliases(tree: ast.Module) -> dict[str, str]:
    """The full name of each thing that the file imports from PyTorch."""
    names = {"jit": "torch.jit"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {each.asname: each.name for each in node.names if each.asname}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    return {short: full for short, full in names.items() if full.partition(".")[0] == "torch"}


class _Portable(ast.NodeTransformer):
    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases

    def _full_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        return self._aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            node.id = _REPLACED.get(self._full_name(node), node.id)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and _ACCELERATOR.fullmatch(node.value):
            node.value = "cpu"
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`device == "cuda"` must be false, and `x.dtype == torch.bfloat16` as true as it was."""
        strings = [
            (each, each.value)
            for each in ast.walk(node)
            if isinstance(each, ast.Constant) and isinstance(each.value, str)
        ]
        self.generic_visit(node)
        for each, value in strings:
            each.value = value
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        name = self._full_name(node)
        if name in _REPLACED and isinstance(node.ctx, ast.Load):
            return ast.copy_location(ast.Name(_REPLACED[name], ast.Load()), node)
        if name in _NARROW:
            node.attr = "float32"
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if called == "startswith":
            return node
        if called == "getattr" and node.args and self._full_name(node.args[0]) == "torch":
            widened = ast.Call(ast.Name(_WIDENED, ast.Load()), [node], [])  # a type, by its name
            return ast.copy_location(widened, node)
        if called in ("parse_args", "parse_known_args") and not (node.args or node.keywords):
            node.func, node.args = ast.Name(PARSED, ast.Load()), [node.func]
            return node
        if called == "autocast" and len(node.args) < 2:
            others = [each for each in node.keywords if each.arg != "enabled"]
            if "cuda.amp" not in ast.unparse(node.func) or not node.args:
                node.keywords = [*others, ast.keyword("enabled", ast.Constant(False))]
            return node
        if isinstance(node.func, ast.Attribute):
            if called == "cuda":
                node.func.attr, node.args, node.keywords = "cpu", [], []
            elif called in ("half", "bfloat16") and not node.args:
                node.func.attr = "float"
        return self.generic_visit(node)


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
            value.func, value.args = ast.Name(CONFIGURED, ast.Load()), [value.func, *value.args]
            return value
    arguments = [ast.Constant(name), value, ast.Constant(bool(_names_in(value)))]
    return ast.copy_location(ast.Call(ast.Name(SETTING, ast.Load()), arguments, []), value)
