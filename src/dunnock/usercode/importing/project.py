"""Importing the user's files, apart from every other project, and as often as settings change."""

import ast
import builtins
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from dunnock.usercode.guard import user_code
from dunnock.usercode.importing import asking, portability
from dunnock.usercode.importing.execution import Execution, File
from dunnock.usercode.importing.locating import locate
from dunnock.usercode.importing.opened_files import files_opened
from dunnock.usercode.importing.top_level import TopLevel
from dunnock.usercode.libraries import is_users
from dunnock.usercode.python_files import split_code

_IMPORTS = threading.RLock()  # sys.path and sys.modules are the whole process's


class Project(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, code: str) -> None:
        self.place, self.entry = split_code(code)
        self.file, self._name, self.folders = locate(self.place)
        if self.file and _is_taken(self._name):
            self._name = f"users_{self._name}"
        self.files: dict[Path, File] = {}
        self.modules: dict[str, ModuleType] = {}
        self.execution = Execution(lambda name, value, is_derived: value, [])
        self._opened: list[str] = []
        self._imported: set[str] = set()  # the top-level names that its code has asked for
        self._callers_path: list[str] = []
        self._entered = self._is_loaded = False

    @property
    def root(self) -> Path:
        """The folder from which the main file has the name that it has here."""
        path = Path(self.main.__file__ or "").absolute()
        return path.parents[self.main.__name__.count(".") + (path.stem == "__init__")]

    @property
    def data(self) -> list[Path]:
        """The files that its code has read. Those of the system and of libraries are left out."""
        near = [
            path.absolute()
            for path in map(Path, dict.fromkeys(self._opened))
            if not path.is_absolute() or any(map(path.is_relative_to, self.folders))
        ]
        own = [path for path in near if path.is_file() and is_users(str(path))]
        return [*map(Path, self.execution.data), *own]

    @property
    def borrowed(self) -> list[Path]:
        """The files of the libraries that it uses from source, which may be edited like its own."""
        libraries = set(filter(self._is_library, self._imported))
        tops = {top for top in libraries if is_users(sys.modules[top].__file__ or "<")}
        modules = [each for name, each in sys.modules.copy().items() if _top(name) in tops]
        files = (getattr(each, "__dict__", {}).get("__file__") for each in modules)
        return list(filter(Path.is_file, map(Path, filter(None, files))))

    def load(self, ask: asking.Ask) -> None:
        """`ask` gives each constant its value. The files run again if any has changed."""
        if self._is_loaded and self.execution.would_repeat(ask):
            return
        self.modules, self.execution, self._is_loaded = {}, Execution(ask, self.folders), False
        with user_code(f"Importing {self.place}"), self.entered():
            self.main = importlib.import_module(self._name)
        self._is_loaded = True

    def top_level(self) -> TopLevel:
        return TopLevel(each for file in self.files.values() for each in file.top_level.statements)

    def tree_of(self, definition: Any) -> ast.stmt | None:
        """The source of a class or function of the project's."""
        file = getattr(self.modules.get(definition.__module__), "__file__", None)
        statements = self.files[Path(file)].top_level.statements if file else []
        named = (each for each in statements if getattr(each, "name", "") == definition.__name__)
        return [None, *named][-1]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Within this, and only here, `import config` means this project's."""
        with _IMPORTS:
            if self._entered:
                yield
                return
            hidden = {name: sys.modules.pop(name) for name in self._rivals()}
            before = set(sys.modules)
            saved = sys.path, sys.argv, sys.dont_write_bytecode
            self._callers_path = sys.path
            sys.path = [*map(str, self.folders), *sys.path]
            sys.argv, sys.dont_write_bytecode = [self.place], True
            sys.modules.update(self.modules)
            sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
            self._entered = True
            try:
                with files_opened(self._opened):
                    yield
            finally:
                self._entered = False
                sys.meta_path.remove(self)
                new = (name for name in sys.modules.keys() - before if not self._is_library(name))
                own = [name for name in new if _is_own(sys.modules[name])]
                self.modules = {name: sys.modules.pop(name) for name in own}
                sys.modules.update(hidden)
                # The code may have added folders, which it may need again.
                added = [Path(each) for each in sys.path if each not in saved[0]]
                self.folders = list(dict.fromkeys([*added, *self.folders]))
                sys.path, sys.argv, sys.dont_write_bytecode = saved

    def _rivals(self) -> list[str]:
        """Modules that the caller has imported under names that this project has too."""
        names = {name for each in self.folders for name in _names_in_use(each)}
        names = (names | self.modules.keys()) - {"__main__"}
        rivals = (name for name in list(sys.modules) if name.partition(".")[0] in names)
        return [name for name in rivals if _is_own(sys.modules[name])]

    def _is_library(self, name: str) -> bool:
        """Whether it is part of a package that was left to Python to import."""
        fields = getattr(sys.modules.get(_top(name)), "__dict__", {})
        is_package = "__path__" in fields and fields.get("__file__") is not None
        is_named = _top(name) == _top(self._name)
        return is_package and not is_named and not isinstance(fields.get("__loader__"), Project)

    def _is_elsewhere(self, package: Path) -> bool:
        """Whether only PYTHONPATH or an editable install leads to it."""
        own = [each.resolve() for each in (Path.cwd(), *self.folders)]
        holder = package.parent.resolve()
        if package.name == _top(self._name) or holder in own:
            return False
        is_source_folder = holder.name == "src" and holder.parent in own
        return not is_source_folder and any(holder == Path(p).resolve() for p in self._callers_path)

    def _folder_above(self, name: str) -> importlib.machinery.ModuleSpec | None:
        """For a folder of the main file's with no __init__.py, which any namesake would beat."""
        if not self.file or not self._name.startswith(f"{name}."):
            return None
        levels = self._name.count(".") - name.count(".") + (self.file.stem == "__init__")
        folder = self.file.parents[levels - 1]
        if (folder / "__init__.py").is_file():
            return None
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        return spec

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == self._name and self.file:
            return importlib.util.spec_from_file_location(name, self.file, loader=self)
        if self._is_library(name):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and (folder := self._folder_above(name)):
            return folder
        if not spec or not (spec.origin or "").endswith(".py") or not is_users(spec.origin or ""):
            return None
        is_top_package = path is None and spec.submodule_search_locations
        if is_top_package and self._is_elsewhere(Path(spec.origin or "").parent):
            self._imported.add(name)
            return None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        path = Path(module.__file__ or "")
        if path not in self.files:
            self.files[path] = File(path, self.entry if module.__name__ == self._name else None)
        module.__dict__["__builtins__"] = vars(builtins) | {
            **asking.builtins_for(self.execution.ask),
            **portability.BUILTINS,
            "__import__": self._import,
            "open": self.execution.open,
            "input": self.execution.refuse_input,
        }
        self.execution.run(self.files[path], module)

    def _import(self, name: str, *arguments: Any, **keywords: Any) -> ModuleType:
        """An import inside a function may run long after loading."""
        self._imported.add(top := _top(name))
        if top in sys.modules and top not in self.modules and not any(arguments[3:]):
            return __import__(name, *arguments, **keywords)
        with self.entered():
            return __import__(name, *arguments, **keywords)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_taken(name: str) -> bool:
    """Whether Python or a library has a module of that name, as for a file named `code.py`."""
    is_imported = name in sys.modules and not _is_own(sys.modules[name])
    return is_imported or name in sys.stdlib_module_names


def _names_in_use(folder: Path) -> list[str]:
    """Of its modules, those that are imported already. A folder of logs, as `wandb`, is none."""
    try:
        taken = [each for each in os.listdir(folder) if each.removesuffix(".py") in sys.modules]
        own = [each for each in taken if each.endswith(".py") or _holds_code(folder / each)]
    except OSError:
        return []
    return [each.removesuffix(".py") for each in own]


def _holds_code(folder: Path) -> bool:
    return any(folder.glob("*.py")) or any(folder.glob("*/*.py"))


def _is_own(module: object) -> bool:
    fields = getattr(module, "__dict__", {})
    if isinstance(fields.get("__loader__"), Project):
        return True
    spec = fields.get("__spec__")
    if spec is None or spec.has_location:
        return spec is not None and spec.origin.endswith(".py") and is_users(spec.origin)
    # A folder without __init__.py. Listing its path would look up its parent, which may be gone.
    folders = spec.submodule_search_locations
    return any(map(is_users, folders if type(folders) is list else getattr(folders, "_path", ())))
