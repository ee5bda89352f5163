"""The steps of `load`. Whatever can be refused is refused before any matrix is packed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.checkpoints import open_checkpoint
from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError, shown
from dunnock.families import Description, describe
from dunnock.isa import chosen_isa
from dunnock.loading.info import ModelInfo
from dunnock.loading.running import BACKENDS, at_8_bits, new_backend, new_scheduler
from dunnock.loading.tokenizers import choose_tokenizer
from dunnock.notices import notice
from dunnock.options import Choice, Integer, Number, checked
from dunnock.plan import Plan
from dunnock.plan.passes import optimise
from dunnock.text import Tokenizer
from dunnock.text.template import PROMPT, around_prompt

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
    description = describe(checkpoint, settings or {})
    chosen, about_tokenizer = choose_tokenizer(tokenizer, checkpoint.path, description)
    info = ModelInfo(
        description.family,
        str(checkpoint.path),
        checkpoint.step,
        checkpoint.loss,
        dict(description.settings),
        description.parameters,
        description.context,
        _defaults(description, chosen),
        [*description.assumptions, *about_tokenizer],
    )
    for assumption in info.assumptions:
        notice(assumption)

    plan = optimise(Plan({"logits": description.logits}))
    try:
        if bits:
            plan = at_8_bits(plan, runner, description.context)
        scheduler = new_scheduler(plan, runner, description.context, cache_mb)
    except MemoryError:
        advice = "Free some" if bits else "Free some, or use bits=8"
        raise DunnockError(f"There is not enough memory for {checkpoint.path}. {advice}.") from None

    rows = description.logits.size
    starts = description.start_token, chosen.start_token
    start = next((token for token in starts if token is not None and token < rows), None)
    speaker = Speaker(
        scheduler, chosen_isa(), chosen, rows, info.context, dict(info.defaults), start
    )
    width = f"{bits} bits" if bits else "as stored"
    return Loaded(speaker, info, runner.name, f"{width}, {runner.description}")


def _defaults(description: Description, tokenizer: Tokenizer) -> dict[str, Any]:
    """The family's own, and then what the tokenizer's files say."""
    defaults = dict(description.defaults)
    template = around_prompt(tokenizer.added_before, tokenizer.added_after, tokenizer)
    if template != PROMPT:
        defaults.setdefault("template", template)
    if tokenizer.end_token is not None:
        defaults.setdefault("stop_tokens", (tokenizer.end_token,))
    return defaults
