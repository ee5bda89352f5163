"""The question-answering transformer of the INF265 course.

Each student names the parts of a block differently, so they are found by their form.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import ACTIVATIONS
from dunnock.families.blocks import split_heads
from dunnock.families.family import Description, Tokenizers
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Choice, Integer
from dunnock.plan import Floats
from dunnock.text import Tokenizer

_USUAL_HEADS = {512: 8, 16: 2}  # by width: the course's two presets


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    has_attention = bool(weights.matching(r"layers\.0\.\w+\.in_proj_weight"))
    return has_attention and "embedding.weight" in weights and "fc_out.weight" in weights


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    vocabulary, width = settings.embedding_shape(weights.shape("embedding.weight", 2))
    heads = settings.heads(width, _USUAL_HEADS.get(width))
    # The loss on a sample text would tell the two apart only if it were like the training data.
    otherwise = "If your block adds the MLP to its normalised input, pass --set residual=Q."
    keeps_input = settings.assumed("residual", Choice(("P", "Q")), "P", otherwise) == "P"
    activation = ACTIVATIONS[settings.choice("activation", ACTIVATIONS, "gelu")]

    def parts(pattern: str) -> list[str]:
        return sorted({match[1] for match in weights.matching(rf"layers\.\d+\.(\w+)\.{pattern}")})

    attention, mlps, norms = parts("in_proj_weight")[0], parts(r"0\.weight"), parts("weight")
    numbered = len(norms) <= 2 and len({name.rstrip("0123456789") for name in norms}) == 1
    settings.require(
        len(mlps) == 1 and numbered,
        "its blocks need one nn.Sequential, and one norm or two numbered ones",
    )
    hidden = weights.shape(f"layers.0.{mlps[0]}.0.weight", 2)[0]
    table, trained = _positions(settings, weights, width)

    x = plan.lookup(weights.matrix("embedding.weight", vocabulary, width), plan.token())
    x += plan.lookup(table, plan.position())
    for layer in range(settings.layers(weights.count("layers"))):
        name = f"layers.{layer}"
        ports = plan.linear(
            weights.layer_norm(x, f"{name}.{norms[0]}"),
            weights.matrix(f"{name}.{attention}.in_proj_weight", 3 * width, width),
            weights.vector(f"{name}.{attention}.in_proj_bias", 3 * width),
        )
        mixed = plan.attention(*split_heads(ports, heads), channel=layer)
        x += weights.linear(mixed, f"{name}.{attention}.out_proj", width, bias=True)
        u = weights.layer_norm(x, f"{name}.{norms[-1]}")
        inner = activation(weights.linear(u, f"{name}.{mlps[0]}.0", hidden, bias=True))
        x = (x if keeps_input else u) + weights.linear(
            inner, f"{name}.{mlps[0]}.2", width, bias=True
        )
    weights.ignore("causal_mask")
    head = weights.matrix("fc_out.weight", vocabulary, width)
    return Description(
        "QA",
        plan.head(x, head, weights.vector("fc_out.bias", vocabulary)),
        settings.context(trained, can_grow=False),
        Tokenizers(("tokenizer.json", "temp/tokenizer.json")),
        _defaults,
    )


def _positions(settings: Settings, weights: Weights, width: int) -> tuple[Floats, int]:
    """The sinusoids as stored, as [positions, width] or with a leading 1, or else computed."""
    if not (stored := weights.matching(r"pos_encoder\.\w+")):
        rows = settings.assumed(
            "max_len", Integer(1, 1 << 16), 128, "Pass --set max_len=N to change it."
        )
        settings.assume("The files have no table of positions, so the course's sinusoids are used.")
        angles = np.arange(rows)[:, None] / 10000 ** (np.arange(width) // 2 * 2 / width)
        table = np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles))
        return Floats((table.astype(np.float32),)), rows
    shape = weights.shape(name := stored[0][0])
    rows = max(shape[:-1], default=1)
    values = weights.vector(name, *((1, rows, width) if len(shape) == 3 else (rows, width)))
    return Floats((values.reshape(rows, width),)), settings.get("max_len", Integer(1, rows), rows)


def _defaults(tokenizer: Tokenizer) -> Mapping[str, Any]:
    return {
        "template": "{prompt}[SEP]",
        "temperature": 0.7,
        "top_k": 0,
        "top_p": 0.95,
        "max_tokens": 100,
        "stop_tokens": (tokenizer.token_id("[END]"),),
    }
