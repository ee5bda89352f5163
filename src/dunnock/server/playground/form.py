"""What the playground shows of a model, and its form, which derives from the options' table."""

import json
from collections.abc import Mapping
from typing import Any

from dunnock.errors import DunnockError
from dunnock.model import LONGEST_CONTEXT, Model
from dunnock.options import (
    DRAFTERS,
    FIELDS,
    Choice,
    Flag,
    Integer,
    Kind,
    Number,
    Pair,
    Several,
    Table,
    Text,
)
from dunnock.server.fields import KINDS
from dunnock.tools.desk import Desk

Json = dict[str, Any]

_COMMON = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "seed", "stop"),
)
_EXAMPLES = {
    "stop": r'"\n", "The end"',
    "stop_tokens": '13, "</s>"',
    "ban_tokens": '13, "</s>"',
    "dry_breakers": r'"\n", ":"',
    "logit_bias": '"13": -5, "yes": 2',
    "dynatemp": "0.5, 1.5",
    "drugs": '"A": 0.1',
    "drugs_shape": "[0, 0], [0.3, 1]",
    "order": '"top_k", "temperature"',
    "examples": '"2024-01-31"',
}
_MEANINGS = {
    "logprobs": "How many alternatives each token shows.",
    "rank": "Order candidates by score, by minimum Bayes risk (mbr), or as regexes.",
    "utility": "For minimum Bayes risk. By default, chrf.",
    "draft": "Go faster, to the same text, by checking guesses looked up in the text so far.",
}
_WHEN_UNSET = {"seed": "random", "logprobs": "5", "draft_tokens": "adapts", "examples": "in prompt"}
_LONGEST_DEFAULT = 200


def description(model: Model, desk: Desk, name: str) -> Json:
    options = desk.options({})
    continues = desk.template.is_continuation
    chat_note, _, chat_ends = _chat(desk)
    notes = [f"This model searches with {options.beams} beams."] if options.beams > 1 else []
    of_prompts = [] if continues else [f"The prompt goes into {_as_typed(options.template)}."]
    offered = [*_COMMON, *(each for each in KINDS if each not in (*_COMMON, "explain"))]
    return {
        "name": name,
        "facts": _facts(model),
        "notes": {"complete": " ".join(notes + of_prompts), "chat": " ".join([*notes, chat_note])},
        "continues": continues,
        "seed": None if options.seed is None else str(options.seed),  # too large for JavaScript
        "ends": {"complete": options.stop_tokens, "chat": (*options.stop_tokens, *chat_ends)},
        "ignores_ends": options.ignore_eos,
        "options": [_field(each) for each in offered],
    }


def defaults_in_force(desk: Desk, given: Mapping[str, object], *, is_chat: bool) -> dict[str, str]:
    """What each empty field stands for, now that some defaults have given way to `given`."""
    values = dict(vars(desk.options(given)))
    if is_chat:
        _, stops, ends = _chat(desk)
        values["stop"] += stops
        values["stop_tokens"] = tuple(dict.fromkeys(values["stop_tokens"] + ends))
    if values["draft"] not in (None, *DRAFTERS):
        values["draft"] = "the server's"
    return {name: _shown(name, values[name]) for name in KINDS}


def _facts(model: Model) -> list[str]:
    info = model.info
    facts = [info.family, f"{info.parameters:,} parameters"]
    facts += [] if info.context == LONGEST_CONTEXT else [f"context {info.context:,}"]
    facts += [f"{info.bits} bits"] if info.bits else []
    return facts + ([] if info.step is None else [f"step {info.step:,}"])


def _chat(desk: Desk) -> tuple[str, tuple[str, ...], tuple[int, ...]]:
    """What there is to say of its format, and the strings and tokens that end a reply."""
    try:
        form = desk.chat_format
    except DunnockError as error:  # completing still works
        return str(error), (), ()
    return form.notice or "", form.stop, form.stop_tokens


def _field(name: str) -> Json:
    kind, example = KINDS[name], _EXAMPLES.get(name)
    field: Json = {
        "name": name,
        "kind": _reader(kind),
        "meaning": _MEANINGS.get(name, FIELDS[name].metadata["meaning"]),
        "takes": f"JSON, as in {example}" if example else FIELDS[name].metadata["kind"].description,
        "example": example,
        "common": name in _COMMON,
        "modes": ["complete"] if name == "template" else ["complete", "chat"],
        "signed": isinstance(kind, Number) and kind.least < 0,
    }
    if isinstance(kind, Choice | Flag):
        field["choices"] = kind.choices if isinstance(kind, Choice) else ("on", "off")
    return field


def _reader(kind: Kind) -> str:
    """Its name in `static/values.js`."""
    if isinstance(kind, Several):
        return "texts" if isinstance(kind.each, Text) else "list"
    readers = {Integer: "integer", Number: "number", Flag: "flag", Choice: "choice"}
    return (readers | {Pair: "list", Table: "table"}).get(type(kind), "text")


def _shown(name: str, value: object) -> str:
    if value is None or value == ():
        return _WHEN_UNSET.get(name, "none") if value is None else "none"
    if isinstance(value, bool) and isinstance(KINDS[name], Flag):
        return "on" if value else "off"
    if callable(value):
        return "a function"
    if isinstance(value, float):
        return f"{value:g}"
    text = str(value) if isinstance(value, str) else _as_typed(value)
    if _reader(KINDS[name]) in ("texts", "list", "table"):
        text = text[1:-1]
    return text if len(text) <= _LONGEST_DEFAULT else f"{text[:_LONGEST_DEFAULT]}…"


def _as_typed(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
