"""When Python code reads a number that depends on the tokens, the run may have taken a branch.

A branch that random tokens do not take would also escape verification, so most reads are refused.
"""

import ast
import functools
import linecache

from dunnock.capture.refusal import Site

_REPORTING = ("print", "warn", "log", "debug", "info", "error")


def is_harmless(site: Site, is_float: bool) -> bool:
    """Whether the line only checks or reports the number.

    A float may also be put aside, as for statistics: verification will notice if it is used.
    """
    if not (around := _statements_at(site.file, site.line)):
        return False
    *outer, statement = around
    if isinstance(statement, ast.If):
        functions = [each for each in outer if isinstance(each, ast.FunctionDef)]
        return not statement.orelse and (
            isinstance(statement.body[-1], ast.Raise)
            or (bool(functions) and _has_no_effect(statement, functions[-1]))
        )
    if isinstance(statement, ast.While):
        return False
    tests = any(isinstance(x, ast.Compare | ast.IfExp | ast.BoolOp) for x in ast.walk(statement))
    return _complains(statement) or (is_float and not tests)


def _complains(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func).rsplit(".")[-1].startswith(_REPORTING)
    return isinstance(statement, ast.Assert | ast.Raise)


def _has_no_effect(branch: ast.If, function: ast.FunctionDef) -> bool:
    """Whether it only complains, and sets names that nothing else uses, such as its message."""
    within = set(ast.walk(branch))
    elsewhere = {x.id for x in ast.walk(function) if isinstance(x, ast.Name) and x not in within}
    for node in within:
        if isinstance(node, ast.Assign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if not all(isinstance(x, ast.Name) and x.id not in elsewhere for x in targets):
                return False
        elif isinstance(node, ast.stmt) and not isinstance(node, ast.If) and not _complains(node):
            return False
    return True


def _statements_at(file: str, line: int) -> list[ast.stmt]:
    """Those that hold the line, the innermost last."""
    around = [
        node
        for node in _statements("".join(linecache.getlines(file)))
        if node.lineno <= line <= (node.end_lineno or node.lineno)
    ]
    return sorted(around, key=lambda node: (node.lineno, -node.col_offset))


@functools.lru_cache(8)
def _statements(source: str) -> list[ast.stmt]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
