"""Transcripts on disk, as one run of rows: there are too many for memory, and they must last."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnock.decoding.drafting.matching import hints, letter
from dunnock.tools.draft_training.writing import LIKELIEST, Transcript

Rows = NDArray[Any]


def row_type(width: int) -> np.dtype[Any]:
    """One position: the model's state and odds there, and what a head is told of the next token."""
    return np.dtype(
        [
            ("features", np.int16, width),  # the bits of bfloat16
            ("likeliest", np.int32, LIKELIEST),
            ("gaps", np.float16, LIKELIEST),
            ("token", np.int32),
            ("hint", np.int32),
            ("matched", np.int16),
            ("is_first", np.int16),  # of its text
        ]
    )


class Corpus:
    def __init__(self, path: Path, width: int, length: int) -> None:
        """Whatever the file holds beyond that length, a killed run left half written."""
        self.width, self._type = width, row_type(width)
        self._file = path.open("a+b")
        self.length = min(length, path.stat().st_size // self._type.itemsize)
        self._file.truncate(self.bytes)

    @property
    def bytes(self) -> int:
        return self.length * self._type.itemsize

    def add(self, transcripts: list[Transcript]) -> None:
        for transcript in transcripts:
            self._file.write(self._rows_of(transcript).tobytes())
            self.length += len(transcript.features)

    def _rows_of(self, transcript: Transcript) -> Rows:
        count = len(transcript.features)
        rows = np.zeros(count, self._type)
        rows["features"] = (transcript.features.view(np.int32) + 0x8000) >> 16
        rows["likeliest"] = transcript.likeliest
        rows["gaps"] = np.minimum(transcript.gaps, np.finfo(np.float16).max)
        rows["token"] = transcript.ids[-count:]
        hinted = hints("".join(map(letter, transcript.ids)), count)
        rows["hint"], rows["matched"] = zip(*hinted, strict=True)
        rows["is_first"][0] = 1
        return rows

    def read(self, starts: NDArray[np.int64], length: int) -> Rows:
        """`[starts, length]`. Reading, unlike mapping, adds nothing to this process's memory."""
        rows = np.empty((len(starts), length), self._type)
        for window, start in zip(rows, starts.tolist(), strict=True):
            self._file.seek(start * self._type.itemsize)
            self._file.readinto(window.view(np.uint8).data)
        return rows

    def flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
