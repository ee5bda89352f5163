"""What each decoding method costs, beside plain decoding on the same model."""

import time
from functools import partial
from typing import Any

from contest import Contest, Rival, Row
from entrants import EIGHT, Entrants

import dunnock

_TOKENS = 96
_PROMPT = "Here is a JSON list of garden birds, each with a name, a description and a wingspan:\n"

_SAMPLERS: dict[str, Any] = {
    "top_p": 0.9,
    "min_p": 0.05,
    "tail_free": 0.95,
    "typical_p": 0.9,
    "top_n_sigma": 1,
    "epsilon_cutoff": 3e-4,
    "eta_cutoff": 3e-4,
    "xtc": 0.5,
    "smoothing": 0.25,
    "dynatemp": (0.5, 1.5),
    "muse": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.3,
    "no_repeat_ngram": 3,
    "dry": 0.8,
    "logit_bias": {100: -5, 200: 2},
}
_BIRD = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "description": {"type": "string"},
        "wingspan": {"type": "integer"},
    },
    "required": ["name", "description", "wingspan"],
    "additionalProperties": False,
}
# Each needs a longer text than is generated, so that no run ends early.
_CONSTRAINTS: dict[str, Any] = {
    "json_schema": {"type": "array", "items": _BIRD, "minItems": 20},
    "regex": r"([A-Z][a-z]+( [a-z]+){2,12}, [0-9]{1,3} cm\.\n){30}",
    "grammar": r"""
        root   ::= "[" space (object "," space){30} object "]"
        value  ::= object | array | string | number | "true" | "false" | "null"
        object ::= "{" space (member ("," space member)*)? space "}"
        member ::= string ":" space value
        array  ::= "[" space (value ("," space value)*)? space "]"
        string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
        number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
        space  ::= [ \n]{0,8}
    """,
}


def _speed(model: dunnock.Model, **options: Any) -> float:
    """Tokens a second, or for beams, steps. Compiling a constraint is part of the time."""
    started = time.perf_counter()
    done = model.generate(_PROMPT, max_tokens=_TOKENS, ignore_eos=True, **options)
    return len(done.tokens) / (time.perf_counter() - started - done.timing.prefill_seconds)


def methods(entrants: Entrants) -> Row:
    model = entrants.model(EIGHT)
    cases: dict[str, dict[str, Any]] = {
        "Top-k off, and no other sampler": {"top_k": 0},
        **{f"`{name}`": {name: value, "top_k": 0} for name, value in _SAMPLERS.items()},
        **{f"`mirostat` {version}": {"mirostat": version} for version in (1, 2)},
        **{f"`{name}`": {name: value} for name, value in _CONSTRAINTS.items()},
        "`drugs`, H, Q and A": {"drugs": dict.fromkeys("HQA", 0.1)},
        "8 beams": {"beams": 8},
    }
    plain = Rival("plain decoding", {"": partial(_speed, model)})
    for work, options in cases.items():
        ours = partial(_speed, model, **options)
        ours()  # the first use builds tables that are then kept
        yield Contest(work, ours, [plain])
