"""Which way a source goes: as a pack, as a built-in family, or through code."""

import dataclasses
import os
from pathlib import Path

from dunnock.checkpoints import Checkpoint, open_checkpoint
from dunnock.errors import DunnockError
from dunnock.families import describe, is_known
from dunnock.loading.fingerprint import fingerprint
from dunnock.loading.identity import Found, identify
from dunnock.loading.own_code import find_with_code
from dunnock.loading.packs import open_pack
from dunnock.loading.runtime import Runtime
from dunnock.loading.source import Source
from dunnock.notices import notice
from dunnock.plan import Plan
from dunnock.plan.passes import optimise
from dunnock.store import is_stored


def locate_weights(source: Source) -> Checkpoint | Path | None:
    """A checkpoint, a pack's path, or None if only the user's code can say where they are."""
    if source.is_live:
        return None
    if is_stored(path := Path(os.path.expanduser(source.model))):
        return path
    try:
        checkpoint = open_checkpoint(source.model, with_tokenizer=source.tokenizer is None)
    except DunnockError:
        if source.code is None or not os.path.exists(path):
            raise
        return None  # an adapter may read any format
    return checkpoint.path if is_stored(checkpoint.path) else checkpoint


def needs_code(source: Source, checkpoint: Checkpoint | None, backend: str = "auto") -> bool:
    if checkpoint is None or source.code is not None:
        return True
    if checkpoint.format != "huggingface":
        return False
    brings_code = source.trust_remote_code and bool(checkpoint.settings.get("auto_map"))
    return backend == "module" or brings_code or not is_known(checkpoint)


def find(source: Source, weights: Checkpoint | Path | None, runtime: Runtime) -> Found:
    """Says aloud whatever was assumed."""
    if isinstance(weights, Path):
        return _fingerprinted(open_pack(str(weights), source, runtime.bits, runtime.choice))
    if weights is None or needs_code(source, weights, runtime.choice):
        found = find_with_code(source, weights, runtime)
    elif runtime.choice == "module":
        raise DunnockError(
            f"The module back end runs a model's own code, and {weights.path} holds none. Name "
            "the file that defines it with --code model.py, or drop --backend."
        )
    else:
        description = describe(weights, source.settings)
        identity = identify(weights, description, source.tokenizer)
        found = Found(identity, optimise(Plan({"logits": description.logits})))
    for assumption in found.identity.info.assumptions:
        notice(assumption)
    return _fingerprinted(found)


def _fingerprinted(found: Found) -> Found:
    if found.identity.fingerprint or not isinstance(found.body, Plan):
        return found
    identity = dataclasses.replace(found.identity, fingerprint=fingerprint(found.body))
    return Found(identity, found.body)
