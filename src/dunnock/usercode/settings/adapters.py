"""Adapters for the user to copy and complete, when a model cannot be built unaided."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from pathlib import Path

from dunnock.usercode.importing.project import Project
from dunnock.usercode.python_files import read_python
from dunnock.usercode.setting_names import is_config
from dunnock.usercode.settings.answers import Answer
from dunnock.usercode.settings.arguments import parameters_of
from dunnock.usercode.settings.trials import Builder


def script_adapter(project: Project) -> str:
    """For a model that a script puts together, from a library's class, say."""
    file = Path(project.main.__file__ or "")
    nodes = ast.walk(ast.parse(read_python(file))) if file.suffix == ".py" else ()
    calls = [n for n in nodes if isinstance(n, ast.Assign) and isinstance(n.value, ast.Call)]
    built = [each for each in calls if ast.unparse(each.targets[0]) in ("model", "net")]
    first = min(built, key=lambda each: each.lineno, default=None)
    example = f", as from line {first.lineno} of {file.name}" if first else ""
    name, renaming = _importable(project)
    lines = [
        f"from {name} import *",
        "",
        "def load():",
        f"    model = ...  # every line that builds or converts it{example}",
        "    return model",
    ]
    return (
        f"If a script puts it together, save this as adapter.py in {project.root}, complete it, "
        f"and pass --code adapter.py:load. Dunnock loads the weights.{renaming}{_block(lines)}"
    )


def class_adapter(builder: Builder, answers: Mapping[str, Answer], unknown: list[str]) -> str:
    """A function to copy, filled in as far as is known."""

    def value(name: str) -> str:
        known = name not in unknown and answers[name].is_literal
        return repr(answers[name].value) if known else "..."

    def argument(parameter: inspect.Parameter) -> str:
        if parameter.name in answers:
            return value(parameter.name)
        if not is_config(parameter.name):
            return "..."
        fields = ", ".join(f"{name}={value(name)}" for name in answers if name not in names)
        kind = parameter.annotation
        is_own = isinstance(kind, type) and kind.__module__ == builder.target.__module__
        return f"{f'code.{kind.__name__}' if is_own else 'SimpleNamespace'}({fields})"

    parameters = parameters_of(builder.target) if isinstance(builder.target, type) else []
    names = [each.name for each in parameters]
    shown_ones = [each for each in parameters if each.default is each.empty or each.name in answers]
    arguments = ", ".join(f"{each.name}={argument(each)}" for each in shown_ones)
    imports = ["from types import SimpleNamespace"] if "SimpleNamespace(" in arguments else []
    name, renaming = _importable(builder.project)
    lines = [
        *imports,
        f"import {name} as code",
        "",
        "def load():",
        f"    return code.{builder.name}({arguments})",
    ]
    return (
        f"Or save this as adapter.py in {builder.project.root}, complete it, and pass "
        "--code adapter.py:load. If `load` takes an argument named checkpoint, it gets the path "
        f"and loads the weights itself.{renaming}{_block(lines)}"
    )


def _importable(project: Project) -> tuple[str, str]:
    """The name to import its main file by, and a sentence if that file needs another name."""
    file, name = Path(project.main.__file__ or ""), project.main.__name__
    package, dot, last = name.rpartition(".")
    if file.stem == "__init__" or (file.stem == last and last.isidentifier()):
        return name, ""
    advice = f" First rename {file.name} to my_model.py, as Python cannot import it by that name."
    return f"{package}{dot}my_model", advice


def _block(lines: list[str]) -> str:
    return "\n\n" + textwrap.indent("\n".join(lines), "    ")
