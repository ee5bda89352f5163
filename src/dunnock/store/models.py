"""Whole files: a model, with its plan and what runs it, or a draft head alone."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dunnock.errors import DunnockError, shown
from dunnock.plan import Plan
from dunnock.store import container
from dunnock.store.checking import check_plan
from dunnock.store.fields import require, typed, whole
from dunnock.store.heads import DraftHead, read_head, write_head
from dunnock.store.matrices import Entries
from dunnock.store.plans import PlanReader, PlanWriter
from dunnock.store.tokenizers import read_tokenizer, write_tokenizer
from dunnock.text import Tokenizer


@dataclass(frozen=True)
class Stored:
    plan: Plan
    context: int
    facts: Mapping[str, Any]
    """JSON, so tuples come back as lists: the family, settings, defaults and so on."""
    start_token: int | None = None
    two_way: bool = False
    tokenizer: Tokenizer | None = None
    draft_head: DraftHead | None = None


def save(path: str | os.PathLike[str], stored: Stored) -> None:
    """Replaces whatever is at the path, all at once."""
    with _writing(path):
        write_model(Path(path), stored, {})


def save_head(path: Path, head: DraftHead) -> None:
    entries = Entries()
    writer = PlanWriter(entries)
    manifest = {"kind": "draft_head", "draft_head": write_head(head, writer, entries)}
    with _writing(path):
        container.write(path, manifest | {"ops": writer.ops, "matrices": writer.matrices}, entries)


def open_head(path: Path) -> DraftHead | None:
    """None unless the file holds a draft head alone."""
    if not container.is_stored(path):
        return None
    with container.reading(path) as (manifest, tensors):
        if manifest["kind"] != "draft_head":
            return None
        reader = PlanReader(manifest["matrices"], manifest["ops"], tensors)
        return read_head(manifest["draft_head"], reader, tensors)


@contextlib.contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DunnockError(f"Cannot write {path}: {error.strerror or error}.") from error


def open_stored(path: str | os.PathLike[str]) -> Stored:
    """Its matrices stay in the file until a back end asks for their rows."""
    return read_model(Path(path))[0]


def write_model(path: Path, stored: Stored, sources: Mapping[str, str]) -> None:
    """`sources` has the hash of each file that an entry of the cache was made from."""
    entries = Entries()
    writer = PlanWriter(entries)
    manifest = {
        "kind": "model",
        "context": stored.context,
        "start_token": stored.start_token,
        "two_way": stored.two_way,
        "facts": stored.facts,
        "sources": sources,
        "tokenizer": stored.tokenizer and write_tokenizer(stored.tokenizer, entries),
        "plan": writer.plan(stored.plan),
        "ops": writer.ops,
        "matrices": writer.matrices,
    }
    if stored.draft_head:
        manifest["draft_head"] = write_head(stored.draft_head, writer, entries)
    container.write(path, manifest, entries)


def read_model(path: Path) -> tuple[Stored, dict[str, str]]:
    with container.reading(path) as (manifest, tensors):
        if (kind := typed(manifest["kind"], str)) == "draft_head":
            raise DunnockError(
                f"{path} is a draft head, not a model. Name the model, and give this as its draft."
            )
        if kind != "model":
            raise DunnockError(f"{path} holds a {shown(kind)}, not a model. Name a model's pack.")
        reader = PlanReader(manifest["matrices"], manifest["ops"], tensors)
        plan, head = reader.plan(manifest["plan"]), manifest.get("draft_head")
        context = whole(manifest["context"], 1)
        logits = plan.outputs["logits"]
        require(len(logits.shape) == 1, "its logits are not flat")
        check_plan(plan, context, logits.size)
        two_way = typed(manifest["two_way"], bool)
        require(not (two_way and plan.causal_only), "its plan takes no two-way prompt")
        start, tokenizer = manifest["start_token"], manifest["tokenizer"]
        stored = Stored(
            plan,
            context,
            typed(manifest["facts"], dict),
            None if start is None else whole(start, 0, logits.size),
            two_way,
            None if tokenizer is None else read_tokenizer(tokenizer, tensors, path),
            None if head is None else read_head(head, reader, tensors),
        )
        return stored, typed(manifest["sources"], dict)
