"""A user's function, named as `file.py:function`."""

import functools
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dunnock.decoding.user_functions import failure
from dunnock.errors import DunnockError, shown, suggestion
from dunnock.usercode.python_files import read_python


def load_function(file: Path, name: str) -> Callable[..., Any]:
    """Runs the file, unless it has already run just as it is now."""
    members = vars(_module(Path(os.path.abspath(file)), read_python(file)))
    function: Callable[..., Any] | None = members.get(name)
    if not callable(function):
        hint = suggestion(name, (key for key, each in members.items() if callable(each)))
        raise DunnockError(f"{file} has no function {shown(name)}.{hint}")
    return function


@functools.cache
def _module(file: Path, source: str) -> types.ModuleType:
    # Its own name might be that of a library. Dataclasses and pickle look a module up by name.
    module = types.ModuleType(f"_dunnock_functions_{hash((file, source)) % 2**64:x}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that no neighbour hides a library
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise DunnockError(f"Running {file} failed with {failure(error)}") from error
    return module
