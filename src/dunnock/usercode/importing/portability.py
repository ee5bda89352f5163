"""Rewriting the user's source to run on the CPU, in float32 and uncompiled."""

import ast
import re
from typing import Any

import torch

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


BUILTINS = {_UNCOMPILED: _uncompiled, _MODULE: torch.nn.Module, _WIDENED: _widened}
"""What the rewritten code calls."""


def make_portable(tree: ast.Module) -> None:
    _Portable(_aliases(tree)).visit(tree)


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
