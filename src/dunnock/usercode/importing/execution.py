"""Running one of the user's files a statement at a time, so that its definitions survive."""

import __future__

import ast
import contextlib
import functools
import importlib
import itertools
import linecache
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import torch

from dunnock.usercode.guard import described, user_code
from dunnock.usercode.importing.asking import REQUIRED, Ask, make_asking
from dunnock.usercode.importing.portability import make_portable
from dunnock.usercode.importing.stand_ins import MissingLibraryError, stand_in
from dunnock.usercode.importing.top_level import TopLevel, bound_by, globals_read, is_main_guard
from dunnock.usercode.python_files import read_python
from dunnock.usercode.setting_names import Role, role_of

_SURROUNDINGS = re.compile(r"cuda|CUDA|argv|environ|getenv")


class _Acting(BaseException):
    """Stops a statement that turns out to do a script's work. No `except Exception` catches it."""


class File:
    def __init__(self, path: Path, entry: str | None) -> None:
        self.path, self._entry, self._text = path, entry, read_python(path)
        linecache.checkcache(str(path))  # capture reads its lines there, and it may have changed
        with user_code(f"Reading {path}"):
            self.top_level = TopLevel(ast.parse(self._text, path).body)
        nodes = [node for each in self.top_level.statements for node in ast.walk(each)]
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        self.relative_levels = max((each.level for each in imports), default=0)
        self._flags = __future__.annotations.compiler_flag * any(
            each.module == "__future__" for each in imports
        )

    @functools.cached_property
    def program(self) -> tuple[list[tuple[ast.stmt, CodeType]], tuple[str, int] | None]:
        """Each statement that is to run, with its code; and what the rest would have done."""
        kept, action = self.top_level.to_run(self._entry)
        tree = ast.parse(self._text, self.path)
        make_portable(tree)
        make_asking(tree)
        rewritten = itertools.filterfalse(is_main_guard, ast.fix_missing_locations(tree).body)
        pairs = zip(self.top_level.statements, rewritten, strict=True)
        return [(old, self._compiled(new)) for old, new in pairs if old in kept], action

    @functools.cached_property
    def read(self) -> set[str]:
        """The global names that its classes read."""
        classes = (each for each in self.top_level.statements if isinstance(each, ast.ClassDef))
        return set().union(*map(globals_read, classes))

    def _compiled(self, statement: ast.stmt) -> CodeType:
        module = ast.Module([statement], [])
        code: CodeType = compile(module, self.path, "exec", self._flags, dont_inherit=True)
        return code


class Execution:
    """One run of a project's files."""

    def __init__(self, ask: Ask, folders: list[Path]) -> None:
        self._ask, self._folders = ask, folders
        self._asked: list[tuple[str, Any, bool, Any]] = []
        self.notes: dict[Path, str] = {}
        self.failures: dict[str, str] = {}  # why each name that is undefined is so
        self.data: list[Path] = []  # the files that the code has opened to read
        self._depth = 0

    def ask(self, name: str, value: Any, is_derived: bool) -> Any:
        answer = self._ask(name, value, is_derived)
        if value is REQUIRED or isinstance(value, int | float | str | list | None):
            self._asked.append((name, value, is_derived, answer))
        return answer

    def would_repeat(self, ask: Ask) -> bool:
        """If so, `ask` takes over for the files that are yet to be imported."""
        self._ask = ask
        answers = ((ask(name, value, derived), old) for name, value, derived, old in self._asked)
        return all(new is old or new == old for new, old in answers)

    def open(self, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        """A script reads `input.txt` from the folder that it is usually started in: its own."""
        if isinstance(file, str | os.PathLike) and not set(mode) & set("wax+"):
            places = (folder / file for folder in (Path.cwd(), *self._folders))
            file = next(filter(os.path.isfile, places), file)
            self.data += [file] if os.path.isfile(file) else []
        elif self._depth and not isinstance(file, int):
            raise _Acting("write files")
        return open(file, mode, *arguments, **keywords)

    def refuse_input(self, *_: object) -> NoReturn:
        if self._depth:
            raise _Acting("prompt")
        raise RuntimeError("it calls input(), and nobody is there to answer. Remove that call")

    def run(self, file: File, module: ModuleType) -> None:
        statements, action = file.program
        if action:
            self._note_action(file, *action)
        with self._watched():
            for statement, code in statements:
                try:
                    exec(code, vars(module))
                except _Acting as acting:
                    self._note_action(file, str(acting), statement.lineno)
                except (Exception, SystemExit) as error:
                    self._survive(error, file, statement, module)
                    self._supply(bound_by(statement), module)
        self._supply(file.read, module)

    def _survive(
        self, error: BaseException, file: File, statement: ast.stmt, module: ModuleType
    ) -> None:
        if isinstance(statement, ast.Import | ast.ImportFrom) and isinstance(error, ImportError):
            self._import_each(statement, module)
            return
        known = set().union(*map(bound_by, file.top_level.statements))
        follows = isinstance(error, NameError) and error.name in known
        # The data, the GPU and the command line of the training run are not here.
        absent = isinstance(error, OSError | ImportError | SystemExit | MissingLibraryError)
        text = "" if isinstance(statement, ast.ClassDef) else ast.unparse(statement)
        absent = absent or bool(_SURROUNDINGS.search(f"{error} {text}"))
        if not (follows or absent or file.path in self.notes):
            raise error
        earlier = self.failures.get(getattr(error, "name", "")) if follows else None
        self.failures |= dict.fromkeys(bound_by(statement), earlier or described(error))
        if not follows:
            self.notes.setdefault(
                file.path,
                f"Line {statement.lineno} of {file.path.name} failed ({type(error).__name__}: "
                f"{str(error)[:120]}), so it and what depends on it were left out.",
            )

    def _import_each(self, statement: ast.Import | ast.ImportFrom, module: ModuleType) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                one: ast.stmt = ast.Import([alias])
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                bound = alias.asname or name
            else:
                one = ast.ImportFrom(statement.module, [alias], statement.level)
                name, bound = f"{statement.module}.{alias.name}", alias.asname or alias.name
            try:
                exec(ast.unparse(one), vars(module))
            except ImportError as error:
                self.failures[bound] = described(error)
                if role_of(alias.name) and isinstance(statement, ast.ImportFrom):
                    self._supply({bound}, module)
                vars(module).setdefault(bound, stand_in(name, error, lambda: self._depth > 0))
        importlib.invalidate_caches()

    def _supply(self, names: set[str], module: ModuleType) -> None:
        """A size that the file could not work out, such as `len(chars)`, is asked for."""
        for name in sorted(names - vars(module).keys()):
            role = role_of(name)
            if role is Role.DEVICE:
                vars(module)[name] = "cpu"
            elif role and len(name) > 4 and (value := self.ask(name, REQUIRED, False)) != REQUIRED:
                vars(module)[name] = value

    def _note_action(self, file: File, action: str, line: int) -> None:
        self.notes[file.path] = (
            f"{file.path.name} would {action} when imported (line {line}), so only its definitions "
            'and constants were taken. Move the rest under `if __name__ == "__main__":` to import '
            "it whole."
        )

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Training and sampling, however they are spelled, have to call a module."""
        thread = threading.get_ident()

        def stop(*_: object) -> None:
            if threading.get_ident() == thread:
                raise _Acting("run a model")

        self._depth += 1
        try:
            with torch.nn.modules.module.register_module_forward_pre_hook(stop):
                yield
        finally:
            self._depth -= 1
