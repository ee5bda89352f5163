"""One file that runs anywhere, with no PyTorch and no user code."""

import os
from pathlib import Path
from typing import NamedTuple

from dunnock.errors import DunnockError
from dunnock.loading import Source, prepare
from dunnock.store import is_stored, open_head, open_stored, save


class Packed(NamedTuple):
    path: Path
    size: int  # in bytes
    family: str
    parameters: int
    bits: int  # 0 for the weights as stored


def pack(source: Source, output: str, bits: int | None, draft: str | None = None) -> Packed:
    path = Path(os.path.expanduser(output))
    _check_output(path, source)
    stored = prepare(source, bits, None if draft is None else Path(os.path.expanduser(draft)))
    _check_output(path, source)  # again, as a capture takes a while
    save(os.path.realpath(path), stored)  # a link stays a link
    facts = open_stored(path).facts  # a fault shows here, not on someone else's machine
    return Packed(path, path.stat().st_size, facts["family"], facts["parameters"], facts["bits"])


def _check_output(path: Path, source: Source) -> None:
    model = os.path.expanduser(source.model)
    if os.path.isdir(path):
        raise DunnockError(f"{path} is a folder. Name a file, such as -o {path / 'model.dunnock'}.")
    if os.path.lexists(path):
        if not is_stored(path) or _is_head(path):
            raise DunnockError(
                f"{path} exists and is not a pack, so it is left alone. Name another file with -o."
            )
        if os.path.exists(model) and os.path.samefile(path, model):
            raise DunnockError(f"{path} is the model itself. Name another file with -o.")
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise DunnockError(f"There is no folder {path.parent}. Make it, or name another with -o.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise DunnockError(f"Cannot write in the folder {folder}. Name another with -o.")


def _is_head(path: Path) -> bool:
    try:
        return open_head(path) is not None
    except DunnockError:  # a damaged pack may be replaced
        return False
