"""A large file, read in pieces."""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from dunnock.errors import DunnockError
from dunnock.files import opened, refuse_lfs_pointer


class WeightFile:
    """Read, not mapped.

    Mapped pages would count as the process's memory, and a trainer that saves over the file would
    crash the process, where here it only causes an error.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with opened(path) as file:
            self._identity = self._identify(file)
            self.start = file.read(256)
        self.size = self._identity[0]
        refuse_lfs_pointer(path, self.start)
        if not self.size:
            raise DunnockError(
                f"{path} is empty. If it is still being written, wait; otherwise copy it again."
            )

    @staticmethod
    def _identify(file: BinaryIO) -> tuple[int, int, int]:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ino

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        if not 0 <= offset <= offset + count <= self.size:
            raise DunnockError(f"{self.path} is damaged: it points outside itself. Copy it again.")
        with opened(self.path) as file:
            content = np.fromfile(file, np.uint8, count, offset=offset)
            unchanged = self._identify(file) == self._identity
        if not unchanged or len(content) != count:
            raise self.changed()
        return content

    def changed(self) -> DunnockError:
        return DunnockError(
            f"{self.path} changed while it was being read. Try again once it is written."
        )

    def wrong_size(self, expected: int) -> DunnockError:
        advice = (
            "It is cut short: if it is still being written, wait; otherwise copy it again."
            if self.size < expected
            else "It is damaged, or of another format: copy it again."
        )
        return DunnockError(
            f"{self.path} has {self.size:,} bytes, but its header describes {expected:,}. {advice}"
        )
