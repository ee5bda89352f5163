"""floppyLLM's BitNet: its base-3 export, and the float checkpoints that it is made from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import sigmoid, silu
from dunnock.families.blocks import DEFAULT_RMS_EPSILON, learned_positions, split, split_heads
from dunnock.families.family import Description, Tokenizers, plain_continuation
from dunnock.families.rope import frequencies
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Choice
from dunnock.plan import Value
from dunnock.plan.ops import Vector
from dunnock.text import Tokenizer

_FIRST = "transformer.h.0"
_ROPE_BASE = 1e8  # it is written as 10,000, with the exponent doubled


class _Variant(NamedTuple):
    normed: str  # which of q, k and v
    value_residual: bool = False
    sine_activation: bool = False


_VARIANTS = {
    "A": _Variant(""),
    "B": _Variant("qk"),
    "C": _Variant("qkv"),
    "D": _Variant("qkv", value_residual=True),
    "E": _Variant("qk", value_residual=True, sine_activation=True),
}


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    return f"{_FIRST}.mlp.gate_value_proj.weight" in weights


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    exported = checkpoint.format == "base-3"
    vocabulary, width = settings.embedding_shape(weights.shape("transformer.wte.weight", 2))
    hidden = weights.shape(f"{_FIRST}.mlp.linear_out.weight", 2)[1]
    bias = settings.flag("bias", f"{_FIRST}.attn.c_attn.bias" in weights)
    normed = "".join(port for port in "qkv" if f"{_FIRST}.attn.{port}_norm.weight" in weights)
    if normed:
        size = weights.shape(f"{_FIRST}.attn.{normed[0]}_norm.weight", 1)[0]
        heads = settings.size("n_head", max(width // size, 1))
        settings.require(
            heads * size == width, f"its heads are {size} wide, so n_head is not {heads}"
        )
    else:
        heads = settings.heads(width, 2)
    settings.require(width // heads % 2 == 0, f"RoPE cannot pair up heads of {width // heads}")
    # The export leaves out the only tensors that tell B from E, and C from D.
    has_alpha = f"{_FIRST}.attn.logit_alpha" in weights
    possible = [
        letter
        for letter, each in reversed(_VARIANTS.items())
        if each.normed == normed and (exported or each.value_residual == has_alpha)
    ]
    settings.require(possible, "its head norms are those of no known variant")
    if len(possible) > 1:
        otherwise = f"If it is from before the value residual, pass --set variant={possible[1]}."
        variant = _VARIANTS[
            settings.assumed("variant", Choice(tuple(possible)), possible[0], otherwise)
        ]
    else:
        variant = _VARIANTS[settings.choice("variant", possible, possible[0])]
    has_final_norm = "transformer.ln_f.weight" in weights
    centred = False
    if has_final_norm:
        otherwise = "The earliest models need --set norm=layer."
        centred = settings.assumed("norm", Choice(("rms", "layer")), "rms", otherwise) == "layer"
    rope = plan.rotary(frequencies(width // heads, _ROPE_BASE), adjacent=True)

    def norm(x: Value, name: str) -> Value:
        if centred:
            return weights.layer_norm(x, name, bias=f"{name}.bias" in weights)
        return plan.rms_norm(x, weights.vector(f"{name}.weight", width), DEFAULT_RMS_EPSILON)

    def learned(name: str, initial: float, *shape: int) -> Vector:
        """The original runs an export with these at their initial values."""
        return np.full(shape, initial, np.float32) if exported else weights.vector(name, *shape)

    def attention(u: Value, name: str, layer: int) -> Value:
        plain = split_heads(weights.linear(u, f"{name}.c_attn", 3 * width, bias=bias), heads)
        q, k, v = (
            plan.rms_norm(
                x, learned(f"{name}.{port}_norm.weight", 1, x.shape[1]), DEFAULT_RMS_EPSILON
            )
            if port in variant.normed
            else x
            for port, x in zip("qkv", plain, strict=True)
        )
        mixed = plan.attention(rope(q), rope(k), v, channel=layer)
        if variant.value_residual:
            mixed += plan.apply("sigmoid", learned(f"{name}.logit_alpha", -2)) * plain[2]
        return weights.linear(mixed, f"{name}.c_proj", width, bias=bias)

    def mlp(u: Value, name: str) -> Value:
        gate, value = split(weights.linear(u, f"{name}.gate_value_proj", 2 * hidden), 2)
        active = silu(gate)
        if variant.sine_activation:
            a, b = (learned(f"{name}.silu.{letter}", 1, 1) for letter in "ab")
            active = sigmoid(gate) * (gate + a * plan.apply("sin", b * gate))
        return weights.linear(active * value, f"{name}.linear_out", width)

    embedding = weights.matrix("transformer.wte.weight", vocabulary, width)
    positions, context = learned_positions(settings, weights, "transformer.wpe.weight", width)
    x = plan.lookup(embedding, plan.token()) + positions
    for layer in range(settings.layers(weights.count("transformer.h"))):
        name = f"transformer.h.{layer}"
        x += attention(norm(x, f"{name}.ln_1"), f"{name}.attn", layer)
        x += mlp(norm(x, f"{name}.ln_2"), f"{name}.mlp")
    x = norm(x, "transformer.ln_f") if has_final_norm else x
    weights.ignore(r".*\.attn\.(rope\.freq_cis|bias)")
    if exported and normed:
        weights.ignore(r".*\.attn\.[qkv]_norm\.weight")
        settings.assume("The head norms' gains in this export are skipped, as in its own script.")
    return Description(
        "BitNet",
        plan.head(x, weights.head_matrix("lm_head.weight", embedding, tied=True)),
        context,
        Tokenizers(
            ("nano_1k/tokenizer.json", "tokenizer.json", "nano_*/tokenizer.json"), or_gpt2=True
        ),
        _defaults,
    )


def _defaults(tokenizer: Tokenizer) -> Mapping[str, Any]:
    return {**plain_continuation(tokenizer), "top_k": 40, "max_tokens": 150, "overflow": "stop"}
