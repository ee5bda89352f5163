"""When Python code reads a number that depends on the tokens, the run may have taken a branch.

A branch that random tokens do not take would also escape verification, so most reads are refused.
"""

import ast
import functools
import linecache
from collections.abc import Iterable

from dunnock.capture.refusal import Site

_REPORTING = ("print", "warn", "log", "debug", "info", "error")


def is_harmless(site: Site, is_float: bool) -> bool:
    """Whether the line only checks or reports the number.

    A float may also be put aside, as for statistics: verification will notice if it is used.
    """
    statement = _statement_at(site.file, site.line)
    if isinstance(statement, ast.If):
        return not statement.orelse and _only_complains(statement.body)
    if statement is None or isinstance(statement, ast.While):
        return False
    tests = any(isinstance(x, ast.Compare | ast.IfExp | ast.BoolOp) for x in ast.walk(statement))
    return _only_complains([statement]) or (is_float and not tests)


def _only_complains(body: Iterable[ast.stmt]) -> bool:
    def complains(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            return ast.unparse(statement.value.func).rsplit(".")[-1].startswith(_REPORTING)
        return isinstance(statement, ast.Assert | ast.Raise)

    statements = list(body)
    return isinstance(statements[-1], ast.Raise) or all(map(complains, statements))


def _statement_at(file: str, line: int) -> ast.stmt | None:
    """The innermost one."""
    around = [
        node
        for node in _statements("".join(linecache.getlines(file)))
        if node.lineno <= line <= (node.end_lineno or node.lineno)
    ]
    return max(around, key=lambda node: (node.lineno, -node.col_offset), default=None)


@functools.lru_cache(8)
def _statements(source: str) -> list[ast.stmt]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
