"""The steps of `load`. Whatever can be refused is refused before any matrix is packed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from dunnock.checkpoints import open_checkpoint
from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError, shown
from dunnock.loading.identity import identify
from dunnock.loading.info import ModelInfo
from dunnock.loading.running import BACKENDS, new_backend, new_speaker
from dunnock.notices import notice
from dunnock.options import Choice, Integer, Number, checked

_MOST_THREADS = 1024


@dataclass(frozen=True)
class Loaded:
    speaker: Speaker
    info: ModelInfo
    backend: str
    how: str  # the weights' width and the back end, in a few words


def assemble(
    source: str | os.PathLike[str],
    *,
    tokenizer: object,
    settings: Mapping[str, object] | None,
    bits: int | None,
    cache_mb: float | None,
    backend: str,
    threads: int | None,
) -> Loaded:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise DunnockError(f"The model must be a path or a hub name, not {shown(source)}.")
    if not isinstance(settings or {}, Mapping) or not all(
        isinstance(k, str) for k in settings or {}
    ):
        raise DunnockError(f"settings must map names to values, not be {shown(settings)}.")
    if bits not in (None, 0, 8):
        raise DunnockError(f"bits must be 8, or 0 for the weights as stored, not {shown(bits)}.")
    if cache_mb is not None:
        cache_mb = checked("cache_mb", Number(0, above_least=True), cache_mb)
    if threads is not None:
        threads = checked("threads", Integer(1, _MOST_THREADS), threads)
    runner = new_backend(checked("backend", Choice(BACKENDS), backend), threads)

    checkpoint = open_checkpoint(source, with_tokenizer=tokenizer is None)
    identity = identify(checkpoint, tokenizer, settings or {})
    for assumption in identity.info.assumptions:
        notice(assumption)
    speaker = new_speaker(identity, runner, bits=bits, cache_mb=cache_mb)
    width = f"{bits} bits" if bits else "as stored"
    return Loaded(speaker, identity.info, runner.name, f"{width}, {runner.description}")
