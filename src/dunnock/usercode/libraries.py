"""Telling the user's own files from libraries, which must be imported once and as they are."""

import contextlib
import functools
import sysconfig
from pathlib import Path

_PYTHON_AND_DUNNOCK = tuple(
    Path(folder).resolve() for folder in (sysconfig.get_path("stdlib"), Path(__file__).parents[1])
)


def is_users(file: str) -> bool:
    """Whether a source file is neither Python's, nor an installed library's, nor Dunnock's."""
    if file.startswith("<"):
        return False
    path = Path(file).resolve()
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    if any(map(path.is_relative_to, _PYTHON_AND_DUNNOCK)):
        return False
    return not any(each.name in _installed_in(each.parent) for each in (path, *path.parents))


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The entries that an installer has put there, as `pip install --target` does anywhere."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            lines = record.read_text(encoding="utf-8", errors="replace").splitlines()
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset(names - {""})
