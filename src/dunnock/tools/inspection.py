"""What a checkpoint is, as far as can be told without running it, or code that is not named."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from dunnock.checkpoints import Checkpoint, Tensor
from dunnock.checkpoints.training import NoWeightsError
from dunnock.dtypes import name_of
from dunnock.errors import DunnockError, shown
from dunnock.families import UnknownFamilyError, describe
from dunnock.loading import Source, checked_runtime
from dunnock.loading.finding import find, locate_weights, needs_code
from dunnock.loading.identity import Found, Identity, identify
from dunnock.plan import Plan

# The first that matches a tensor's name claims it.
_PARTS = {
    "norms": r"norm|ln_?[\df]|\.n[12]\.",
    "experts": r"experts|router",
    "attention": r"\.(attn|att|attention|self_attn|sa|mha|multihead\w+)\.",
    "MLP": r"\.(mlp|MLP\w*|ff|ffwd|feed_forward)\.",
    "positions": r"wpe|pos_|position",
    "embeddings": r"wte|emb",
    "head": r"head|fc_out|^output\.",
    "other": r"",
}
_UNKNOWN = "It is of no family that Dunnock knows. Name the file that defines it: --code model.py."
_THROUGH_TRANSFORMERS = (
    "It is of no built-in family, so it is built by transformers and captured when it first runs. "
    "`dunnock check` tries that."
)


def inspect(source: Source) -> dict[str, Any]:
    """Plain data. `problem` says what keeps the model from running, if anything does."""
    try:
        checkpoint = locate_weights(source)
    except NoWeightsError as error:
        return {"file": str(error.path), "contents": _outline(error.content), "problem": str(error)}
    if not isinstance(checkpoint, Checkpoint):
        return _of_found(find(source, checkpoint, checked_runtime("auto")))
    try:
        if not needs_code(source, checkpoint):
            return _of_family(checkpoint, source)
        if source.code is None and not source.trust_remote_code:
            return _as_stored(checkpoint) | {"note": _THROUGH_TRANSFORMERS}
        return _of_found(find(source, checkpoint, checked_runtime("auto")))
    except DunnockError as error:
        is_unknown = isinstance(error, UnknownFamilyError)
        return _as_stored(checkpoint) | {"problem": _UNKNOWN if is_unknown else str(error)}


def _of_family(checkpoint: Checkpoint, source: Source) -> dict[str, Any]:
    description = describe(checkpoint, source.settings)
    parts = {"parts": _by_part(description.sizes)}
    try:
        return _of_identity(identify(checkpoint, description, source.tokenizer)) | parts
    except DunnockError as error:
        facts = {"family": description.family, "settings": dict(description.settings)}
        return _as_stored(checkpoint) | facts | parts | {"problem": str(error)}


def _of_found(found: Found) -> dict[str, Any]:
    backend = "native" if isinstance(found.body, Plan) else "module"
    return _of_identity(found.identity) | {"backend": backend}


def _of_identity(identity: Identity) -> dict[str, Any]:
    tokenizer = f"{identity.tokenizer.source}, {identity.tokenizer.size:,} tokens"
    info = identity.info
    return dataclasses.asdict(info) | {"tokenizer": tokenizer, "bits": info.bits or None}


def _by_part(sizes: Mapping[str, int]) -> dict[str, int]:
    parts: Counter[str] = Counter()
    for name, size in sizes.items():
        parts[next(part for part, marks in _PARTS.items() if re.search(marks, name))] += size
    return dict(parts.most_common())


def _as_stored(checkpoint: Checkpoint) -> dict[str, Any]:
    """Tensors that differ only in the numbers in their names are shown once."""
    counts = Counter(
        (re.sub(r"(?<=\.)\d+(?=\.)", "N", name, count=1), _summary(tensor))
        for name, tensor in checkpoint.tensors.items()
    )
    return {
        "file": str(checkpoint.path),
        "step": checkpoint.step,
        "loss": checkpoint.loss,
        "settings": {name: _summary(value) for name, value in checkpoint.settings.items()},
        "parameters": sum(tensor.size for tensor in checkpoint.tensors.values()),
        "tensors": [f"{name}: {form}" + f" x {n}" * (n > 1) for (name, form), n in counts.items()],
    }


def _outline(content: object) -> dict[str, object]:
    entries = list(content.items()) if isinstance(content, dict) else [("all", content)]
    return {str(key): _summary(value) for key, value in entries[:100]}


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        kind = name_of(value.dtype) if value.ternary_scale is None else "ternary"
        return f"{kind}{list(value.shape)}"
    if isinstance(value, dict | list):
        return f"{len(value)} entries"
    return value if value is None or isinstance(value, int | float) else shown(value).strip("'")
