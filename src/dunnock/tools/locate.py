"""From the command line's ways of naming a model to a source that `load` takes."""

import os
from pathlib import Path

from dunnock.checkpoints.discovery import nanochat_base, nanochat_run, newest_first
from dunnock.errors import DunnockError
from dunnock.loading import Source, checked_source

__all__ = ["Source", "checked_source", "locate"]


def locate(named: str | None, stage: str | None, tag: str | None, step: int | None) -> str | Path:
    in_nanochat = stage is not None or tag is not None
    if named is None:
        named = str(nanochat_base()) if in_nanochat else os.environ.get("CHECKPOINT_DIR") or "."
    if not in_nanochat and step is None:
        return named
    folder = Path(os.path.expanduser(named))
    if not os.path.isdir(folder):
        raise DunnockError(
            f"--source, --model-tag and --step choose within a folder, and {folder} is none. "
            "Name the folder above the checkpoints, or set NANOCHAT_BASE_DIR to it."
        )
    return newest_first(nanochat_run(folder, stage, tag) if in_nanochat else folder, step)[0]
