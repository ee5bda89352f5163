"""The name and the folders under which the file that `--code` names is imported."""

import os
from pathlib import Path

from dunnock.errors import DunnockError
from dunnock.usercode.importing.execution import File

_ROOT_MARKS = (".git", "pyproject.toml", "setup.py", "requirements.txt", "README.md")
_LEVELS_ABOVE = 3


def locate(place: str) -> tuple[Path | None, str, list[Path]]:
    """The file if one was named, its module's name, and the folders to import from."""
    path = Path(os.path.abspath(os.path.expanduser(place)))
    if path.is_dir() and (path / "__init__.py").is_file():
        path /= "__init__.py"
    if not path.is_file():
        if path.suffix == ".py" or not all(map(str.isidentifier, place.split("."))):
            raise DunnockError(
                f"There is no file {place}. --code takes model.py, model.py:ClassOrFunction or "
                "package.module:ClassOrFunction."
            )
        return None, place, [each for each in (Path.cwd(), Path.cwd() / "src") if each.is_dir()]
    if path.suffix != ".py":
        advice = " Run `jupyter nbconvert --to script` on it." if path.suffix == ".ipynb" else ""
        raise DunnockError(f"--code takes a Python file, and {place} is not one.{advice}")
    root = path.parent
    for _ in range(File(path, None).relative_levels):
        root = root.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    parts = path.with_suffix("").relative_to(root).parts
    parts = parts[:-1] if parts[-1] == "__init__" and len(parts) > 1 else parts
    name = ".".join([*parts[:-1], parts[-1].replace(".", "_")])
    folders = [root, path.parent, *_up_to_project(path.parent)]
    return path, name, list(dict.fromkeys(folders))


def _up_to_project(folder: Path) -> list[Path]:
    """`from src.layers import Block` works where scripts are started, at the project's top."""
    folders, home = [], Path(os.path.expanduser("~"))  # `Path.home` fails for a user with none
    for each in (folder, *folder.parents[:_LEVELS_ABOVE]):
        if each != folder and each in (home, Path(each.anchor)):
            break
        folders.append(each)
        if any((each / mark).exists() for mark in _ROOT_MARKS) and each != folder:
            break
        if (each / ".git").exists():
            break
    return folders
