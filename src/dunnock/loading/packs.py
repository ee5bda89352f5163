"""A model as the store holds it, and back."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from dunnock.errors import DunnockError, listed
from dunnock.loading.identity import Found, Identity
from dunnock.loading.info import ModelInfo
from dunnock.loading.source import Source
from dunnock.loading.tokenizers import ANY_PROJECT, choose_tokenizer
from dunnock.options import checked_options
from dunnock.plan import Plan
from dunnock.store import Stored, open_stored

_TYPES: dict[str, Any] = {
    "family": str,
    "file": str,
    "step": int | None,
    "loss": int | float | None,
    "settings": dict,
    "parameters": int,
    "defaults": dict,
    "assumptions": list,
}


def facts_of(info: ModelInfo) -> dict[str, Any]:
    return {name: plain(getattr(info, name)) for name in _TYPES}


def plain(value: object) -> Any:
    """As JSON gives it back. A module's settings can be any objects."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def info_of(facts: Mapping[str, Any], context: int) -> ModelInfo | None:
    """None if the facts are damaged."""
    if not all(name in facts and isinstance(facts[name], kind) for name, kind in _TYPES.items()):
        return None
    try:
        defaults = checked_options(facts["defaults"])
    except DunnockError:
        return None
    if "draft" in defaults:  # a file must not make Dunnock open, or download, another
        return None
    fields: dict[str, Any] = {name: facts[name] for name in _TYPES} | {"defaults": defaults}
    return ModelInfo(context=context, **fields)


def as_stored(identity: Identity, plan: Plan) -> Stored:
    info = identity.info
    facts = facts_of(info) | {"file": os.path.basename(info.file), "bits": info.bits}
    facts["fingerprint"] = identity.fingerprint
    if info.mean_kl is not None:
        facts["mean_kl"] = info.mean_kl
    start, tokenizer, head = identity.start_token, identity.tokenizer, identity.draft_head
    return Stored(plan, info.context, facts, start, identity.two_way, tokenizer, head)


def open_pack(path: str, source: Source, bits: int | None, backend: str) -> Found:
    """What was assumed is not said again: its author heard it, and it can no longer be changed."""
    stored = open_stored(path)
    info, packed_bits = info_of(stored.facts, stored.context), stored.facts.get("bits", 0)
    mean_kl = stored.facts.get("mean_kl")
    widths = (4, 8) if stored.plan.rescores else (0, 4, 8)  # such a head cannot be narrowed again
    if info is None or packed_bits not in widths or not isinstance(mean_kl, float | None):
        raise DunnockError(
            f"{path} describes its model in a way that this Dunnock cannot read. Upgrade Dunnock, "
            "or pack the model again."
        )
    conflicts = {
        "--tokenizer": source.tokenizer is not None and stored.tokenizer is not None,
        "--code": source.code is not None,
        "--set": bool(source.settings),
        "--backend module": backend == "module",
        f"--bits {bits}": bits is not None and packed_bits not in (0, bits),
    }
    if flags := [flag for flag, conflicting in conflicts.items() if conflicting]:
        width = f" at {packed_bits} bits" * bool(packed_bits)
        raise DunnockError(
            f"{path} is a pack: its plan, settings, tokenizer and weights{width} are fixed. Drop "
            f"{listed(flags)}, or name the checkpoint that it was made from."
        )
    rows = stored.plan.outputs["logits"].size
    tokenizer, _ = choose_tokenizer(stored.tokenizer or source.tokenizer, None, rows, ANY_PROJECT)
    info = dataclasses.replace(info, file=path, bits=int(packed_bits), mean_kl=mean_kl)
    start, fingerprint = stored.start_token, str(stored.facts.get("fingerprint", ""))
    identity = Identity(
        info, tokenizer, rows, start, stored.two_way, fingerprint, stored.draft_head
    )
    return Found(identity, stored.plan)
