"""What makes two runs the same job: all that decides its answers, and no path or date."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

import dunnock
from dunnock.checkpoints.huggingface import shards_of
from dunnock.files import file_digest
from dunnock.model import Model
from dunnock.options import FIELDS
from dunnock.tools.batch.asking import Asking

if TYPE_CHECKING:
    from dunnock.backends.torch import Device

_NOT_OF_THE_TEXT = ("seed", "draft", "draft_tokens")  # the seed is recorded by itself
_PROBE_TOKENS, _PROBE_LOGITS = 8, 32
_SAMPLE_TEXT = "The quick brown fox, 1234567890 times; don't STOP.\n  Naïve café?"
# How far the same model's logits may differ, as a share of their spread.
_BY_THREADS, _BY_ARITHMETIC = 0.01, 0.25


@dataclass(frozen=True)
class Identity:
    parts: dict[str, str]
    """Digests, each by the name that a message gives it."""
    arithmetic: str
    """What decides the last bits of the logits."""
    is_exact: bool
    """Whether one arithmetic always gives the same bits."""
    probe: list[float]
    """A few logits. They stand for the model's code, which may be spread over any files."""

    def differences(self, other: "Identity") -> list[str]:
        names = [name for name in self.parts if other.parts.get(name) != self.parts[name]]
        if not {"weights", "model settings", "tokenizer"} & {*names} and not self._acts_as(other):
            names.append("model code")
        return names

    def _acts_as(self, other: "Identity") -> bool:
        if self.arithmetic != other.arithmetic:
            share = _BY_ARITHMETIC
        else:
            share = 0 if self.is_exact else _BY_THREADS
        mine, theirs = np.array(self.probe), np.array(other.probe)
        return mine.shape == theirs.shape and bool(abs(mine - theirs).max() <= share * mine.std())


def identity_of(asking: Asking, input_digest: str) -> Identity:
    model, info = asking.model, asking.model.info
    options: dict[str, object] = {
        name: value
        for name, field in FIELDS.items()
        if name not in _NOT_OF_THE_TEXT
        and (value := getattr(asking.resolved, name)) != field.default
    }
    options |= {name: list(map(_function, texts)) for name, texts in asking.functions.items()}
    prompts = [dataclasses.asdict(asking.prompts), asking.chat, asking.system]
    parts = {
        "input": input_digest,
        "weights": _digest([file_digest(path) for path in _weight_files(Path(info.file))]),
        "model settings": _digest([info.family, info.settings, info.context, info.bits]),
        "tokenizer": _digest(_tokenizer_facts(model, asking.chat)),
        "prompt or template": _digest(prompts),
        "options": _digest([options, asking.show, asking.cuts_prompts]),
    }
    where = device_of(model) or model._speaker.isa.name
    arithmetic = f"Dunnock {dunnock.__version__}, {model.backend} on {where}"
    return Identity(parts, arithmetic, model.backend == "native", _probe(model))


def device_of(model: Model) -> "Device | None":
    """Where PyTorch was asked to run it."""
    backend = model._speaker.scheduler.backend
    return getattr(backend, "device", None)


def _digest(data: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(data, default=_plain).encode())


def _plain(value: object) -> object:
    """Not an object's repr, which may hold its address."""
    return dict(value) if isinstance(value, Mapping) else type(value).__name__


def _function(text: str) -> list[str]:
    file, _, name = text.rpartition(":")
    return [file_digest(Path(os.path.expanduser(file))), name]


def _weight_files(path: Path) -> list[Path]:
    path = Path(os.path.expanduser(path))
    if path.is_dir():  # an adapter's, which may hold anything, even the output: the probe must do
        return []
    return shards_of(path) if path.name.endswith(".index.json") else [path]


def _tokenizer_facts(model: Model, chat: bool) -> list[Any]:
    tokenizer = model.tokenizer
    sample = "".join(filter(tokenizer._knows, _SAMPLE_TEXT))
    facts = [tokenizer.size, sorted(tokenizer.specials.items()), chat and tokenizer.chat_template]
    try:
        return [*facts, tokenizer.decode(range(tokenizer.size)), tokenizer._encode(sample, True)]
    except dunnock.DunnockError:  # a user's own object may refuse either
        return facts


def _probe(model: Model) -> list[float]:
    def spread(count: int) -> list[int]:
        return [int(x) for x in np.linspace(0, model._speaker.vocabulary - 1, count)]

    logits = model.logits(spread(min(_PROBE_TOKENS, model.info.context)))[-1]
    chosen = logits[spread(_PROBE_LOGITS)]
    return [float(x) for x in np.nan_to_num(chosen, posinf=0, neginf=0)]
