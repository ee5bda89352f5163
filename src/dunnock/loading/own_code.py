"""A model that code defines: from the cache if it can be, or else captured, or else as it is."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from dunnock.checkpoints import Checkpoint
from dunnock.checkpoints.huggingface import shards_of
from dunnock.errors import DunnockError
from dunnock.loading.identity import Found
from dunnock.loading.nearby import configs_digest
from dunnock.loading.own_model import OwnModel, identity_of, open_own_model, tokenizer_for
from dunnock.loading.packs import facts_of, info_of
from dunnock.loading.runtime import Runtime
from dunnock.loading.source import Source
from dunnock.store import CaptureCache, Stored, can_store
from dunnock.usercode.python_files import split_code

if TYPE_CHECKING:
    from dunnock.loading.capturing import Verified


class UncapturedError(DunnockError):
    def __init__(self, problem: str) -> None:
        super().__init__(f'{problem} With the back end "auto" or "module", it runs as it is.')
        self.problem = problem


def find_with_code(source: Source, checkpoint: Checkpoint | None, runtime: Runtime) -> Found:
    try:
        return _find(source, checkpoint, runtime)
    except (DunnockError, BrokenPipeError):
        raise
    except Exception as error:  # a stranger's objects can break any step that handles them
        raise DunnockError(
            f"Dunnock could not handle this model ({type(error).__name__}: {error!s:.200}). Try "
            "--backend module, or an adapter that builds it, as in --code adapter.py:load. "
            "--debug gives the traceback."
        ) from error


def _find(source: Source, checkpoint: Checkpoint | None, runtime: Runtime) -> Found:
    cache = None if runtime.choice == "module" else _cache_for(source, checkpoint)
    if cache and (stored := cache.find()) and (found := _cached(stored, source, checkpoint)):
        return found
    own = open_own_model(source, checkpoint, runtime.threads).without_faulty_step()
    if runtime.choice == "module":
        return own.as_it_is(device=runtime.device)

    from dunnock.loading.capturing import Failed, captured_and_verified

    outcome = captured_and_verified(own.caller, own.given_context, runtime.on_cpu)
    if not isinstance(outcome, Failed):
        found = own.captured(outcome)
        if cache:
            return dataclasses.replace(found, body=_kept(cache, own, outcome).plan)
        return found
    problem = f"{own.caller.model.name} cannot run natively: {outcome.reason}."
    if runtime.choice != "auto":
        raise UncapturedError(problem)
    unapplied = f", and bits={runtime.bits} is not applied" if runtime.bits else ""
    return own.as_it_is(
        f"{problem} So it runs as it is, in PyTorch, which is slower{unapplied}.",
        leaks=outcome.leak,
        device=runtime.device,
    )


def _cache_for(source: Source, checkpoint: Checkpoint | None) -> CaptureCache | None:
    try:
        settings = json.dumps(dict(source.settings), sort_keys=True)
    except (TypeError, ValueError):  # objects, of which nothing says whether they are the same
        return None
    if source.is_live:
        return None
    if checkpoint:
        weights = list(dict.fromkeys([checkpoint.path, *shards_of(checkpoint.path)]))
    elif (path := Path(os.path.expanduser(source.model))).is_file():
        weights = [path]
    else:
        return None
    recorded = checkpoint.settings if checkpoint else {}
    key = {
        # The files near a checkpoint help to build the module, so a copy elsewhere may differ.
        "place": os.path.abspath(weights[0]),
        "recorded": json.dumps(recorded, default=lambda _: None, skipkeys=True),
        "code": source.code and _wherever_it_is_typed(source.code),
        "settings": settings,
        "trust_remote_code": source.trust_remote_code,
        "names_tokenizer": source.tokenizer is not None,
    }
    return CaptureCache(weights, key)


def _wherever_it_is_typed(code: str) -> tuple[str, str | None]:
    """The same words mean another file in another working folder."""
    place, entry = split_code(code)
    if os.path.isfile(file := os.path.expanduser(place)):
        return os.path.realpath(file), entry
    return os.getcwd(), code


def _kept(cache: CaptureCache, own: OwnModel, verified: "Verified") -> Stored:
    """Only the code's own tokenizer is kept. Any other is found afresh, so it can be changed."""
    model, tokenizer = own.caller.model, own.tokenizer
    is_own = own.source.tokenizer is None and model.tokenizer is not None
    sources = list(model.sources)
    if is_own and isinstance(model.tokenizer, str | os.PathLike):
        sources += filter(Path.is_file, [Path(tokenizer.source)])
    facts = facts_of(own.info(verified.context)) | {"own_tokenizer": is_own}
    facts |= {"searched": list(map(str, model.searched)), "configs": configs_digest(model.searched)}
    kept = tokenizer if is_own and can_store(tokenizer) else None
    return cache.keep(
        Stored(verified.plan, verified.context.length, facts, tokenizer=kept), sources
    )


def _cached(stored: Stored, source: Source, checkpoint: Checkpoint | None) -> Found | None:
    if (info := info_of(stored.facts, stored.context)) is None:
        return None
    if stored.facts.get("configs") != configs_digest(stored.facts.get("searched", ())):
        return None
    if stored.facts.get("own_tokenizer") and stored.tokenizer is None:
        # It exists only as code, which has to run. The capture is still spared.
        own = open_own_model(source, checkpoint, None)
        tokenizer, about = own.tokenizer, own.about_tokenizer
    else:
        tokenizer, about = tokenizer_for(source, checkpoint, stored.tokenizer, _rows(stored))
    info = dataclasses.replace(info, file=str(checkpoint.path if checkpoint else source.model))
    identity = identity_of(info, _rows(stored), tokenizer, about, source, checkpoint)
    return Found(identity, stored.plan)


def _rows(stored: Stored) -> int:
    return stored.plan.outputs["logits"].size
