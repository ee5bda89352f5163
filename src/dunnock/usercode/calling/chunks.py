"""Modules whose forward takes only multiples of some length."""

import re
from dataclasses import replace
from typing import Any

import torch

from dunnock.usercode.calling.conventions import Call, Layout
from dunnock.usercode.calling.prober import Prober, Way, agree

_CHUNK_LENGTH = re.compile(r"_?(chunk|segment|patch|block)(_?(size|len|length))?", re.IGNORECASE)
_USUAL = (4, 8, 16, 32, 64, 128, 256)
_LONGEST = 512


def lengths_named(
    module: torch.nn.Module, name: re.Pattern[str]
) -> list[tuple[dict[str, Any], str]]:
    """Where its parts, or the settings that they hold, keep a whole number above 1 so named."""
    parts = [vars(part) for part in module.modules()]
    held = [getattr(each, "__dict__", each) for part in parts for each in part.values()]
    holders = {id(each): each for each in parts + held if isinstance(each, dict)}
    return [
        (holder, key)
        for holder in holders.values()
        for key, value in holder.items()
        if type(value) is int and value > 1 and name.fullmatch(str(key))
    ]


def stated_chunks(module: torch.nn.Module) -> list[int]:
    lengths = {holder[key] for holder, key in lengths_named(module, _CHUNK_LENGTH)}
    return sorted(each for each in lengths if each <= _LONGEST)


def required_chunk(prober: Prober, way: Way, context: int | None) -> int | None:
    """A text shorter than a chunk may well run, so a stated length is always tried."""
    lengths = {*stated_chunks(prober.module), *(_USUAL if prober.needs_long_texts else ())}
    for length in sorted(each for each in lengths if 2 * each <= (context or 2 * each)):
        if not prober.takes(way, length + 1) and all(
            prober.takes(way, count * length) for count in (1, 2)
        ):
            return length
    return None


def padded(prober: Prober, way: Way, chunk: int) -> Way | None:
    """A way that takes any length, if filling the last chunk changes no earlier position."""
    if not way.reading.all_positions:
        return None

    def logits(ids: torch.Tensor) -> torch.Tensor:
        length = ids.shape[1]
        return way(torch.cat([ids, ids.new_zeros(1, -length % chunk)], 1))[:length]

    ids = prober.ids(2 * chunk)
    whole = prober.run(way, ids)
    for length in (1, chunk + 1, 2 * chunk - 1):
        if not agree(whole[:length], prober.run(logits, ids[:, :length])):
            return None
    masks = way.call.masks if isinstance(way.call, Call) else None
    call = Call(logits, Layout("BT"), {}, masks)
    return replace(
        way,
        call=call,
        reading=replace(way.reading, path=(), is_transposed=False, head=None, width=whole.shape[1]),
    )
