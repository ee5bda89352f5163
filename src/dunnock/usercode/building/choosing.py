"""Which of the user's classes is the model."""

import ast
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

from dunnock.errors import DunnockError, listed, suggestion
from dunnock.usercode.importing.project import Project
from dunnock.usercode.settings.adapters import script_adapter
from dunnock.usercode.settings.shapes import Shapes, views

_FACTORY = re.compile(r"(build|make|create|get|init)_?\w*(model|transformer|gpt|net|lm)\w*", re.I)


def _classes(project: Project) -> dict[str, type]:
    """Those that the main file defines or imports, by their names there."""
    found: dict[type, str] = {}
    for name, each in vars(project.main).items():
        if isinstance(each, type) and issubclass(each, torch.nn.Module):
            package = each.__module__.partition(".")[0]
            if each.__module__ in project.modules or project.main.__name__.startswith(package):
                found.setdefault(each, name)
    return {name: kind for kind, name in found.items()}


def named(project: Project) -> Any:
    """What follows the colon in --code."""
    target: Any = project.main
    for part in (project.entry or "").split("."):
        if not hasattr(target, part):
            cause = project.execution.failures.get(part)
            known = [*_classes(project), *_functions(project)]
            hint = suggestion(part, known) or f" It defines {listed(known) or 'nothing'}."
            raise DunnockError(
                f"{project.place} has no {project.entry}" + (f": {cause}" if cause else f".{hint}")
            )
        target = getattr(target, part)
    is_other_class = isinstance(target, type) and not issubclass(target, torch.nn.Module)
    if is_other_class or not callable(target):
        raise DunnockError(
            f"{project.entry} is neither a torch.nn.Module nor a function. Name one of "
            f"{listed([*_classes(project), *_functions(project)])}."
        )
    return target


def _functions(project: Project) -> list[str]:
    members = vars(project.main).items()
    own = project.main.__name__
    return [name for name, each in members if inspect.isfunction(each) and each.__module__ == own]


def candidates(project: Project, shapes: Shapes) -> Iterator[list[str]]:
    """Groups of equally likely names, the likeliest first: classes, then what builds them."""
    classes = _classes(project)
    if not classes:
        causes = "".join(f"\n{each}" for each in list(project.execution.failures.values())[:1])
        functions = _functions(project)
        hint = f", or name a function, as in {project.place}:{functions[-1]}" if functions else ""
        raise DunnockError(
            f"{project.place} defines no torch.nn.Module. Name the file that does{hint}.{causes}"
            f"\n{script_adapter(project)}"
        )
    tops = [[name.partition(".")[0] for name in view] for view in views(shapes)]
    parts = {name for kind in classes.values() for name in _called(project, kind)}

    def score(name: str) -> tuple[float, bool, bool, int, bool]:
        """The share of the tensors that it assigns, under the shortest prefix that serves."""
        assigned = _assigned(project, classes[name])
        shares = [sum(name in assigned for name in top) / max(len(shapes), 1) for top in tops]
        best = max(shares)
        runs = classes[name].forward is not torch.nn.Module.forward  # type: ignore[attr-defined]
        is_own = classes[name].__module__ == project.main.__name__
        return round(best, 1), runs, is_own, -shares.index(best), name not in parts

    scores = {name: score(name) for name in classes}
    ranks = sorted(set(scores.values()), reverse=True)
    for rank in ranks[:1] + [each for each in ranks[1:4] if each[0] >= 0.4]:
        yield [name for name in classes if scores[name] == rank]
    yield from ([name] for name in _functions(project) if _FACTORY.fullmatch(name))


def _called(project: Project, kind: type) -> set[str]:
    tree = project.tree_of(kind)
    calls = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.Call))
    return {ast.unparse(each.func) for each in calls} - {kind.__name__}


def _assigned(project: Project, kind: type) -> set[str]:
    trees = filter(None, map(project.tree_of, kind.__mro__))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    registered = (n.value for n in nodes if isinstance(n, ast.Constant))
    return {each.attr for each in stored} | {each for each in registered if isinstance(each, str)}
