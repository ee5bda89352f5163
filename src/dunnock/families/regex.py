"""irex, the English-to-regex model, as MLX saves it."""

from collections.abc import Mapping
from typing import Any

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import silu
from dunnock.families.blocks import split_heads
from dunnock.families.family import Description, Tokenizers
from dunnock.families.rope import frequencies
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Flag, Number
from dunnock.plan import Value
from dunnock.text import Tokenizer
from dunnock.text.two_sided import EOS, PAD, SEP, TwoSided

# The original has no limit, as its `max_len` only filters training data. This is far past any use.
_CONTEXT = 4096


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    return all(f"{name}.weight" in weights for name in ("emb", "blocks.0.n1", "blocks.0.attn.qkv"))


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    vocabulary, width = settings.embedding_shape(weights.shape("emb.weight", 2))
    hidden = weights.shape("blocks.0.mlp.gate.weight", 2)[0]
    heads = settings.heads(width)
    settings.require(width // heads % 2 == 0, f"RoPE cannot pair up heads of {width // heads}")
    base = settings.get("rope_base", Number(0, above_least=True), 10000.0)
    rope = plan.rotary(frequencies(width // heads, base), adjacent=False)
    if checkpoint.settings:  # configs from before the option lack it
        two_way = settings.flag("prefix", False)
    else:
        two_way = settings.assumed(
            "prefix", Flag(), False, "For a two-way prompt, --set prefix=true."
        )

    def norm(x: Value, name: str) -> Value:
        return plan.rms_norm(x, weights.vector(f"{name}.weight", width), 1e-5)

    embedding = weights.matrix("emb.weight", vocabulary, width)
    x = plan.lookup(embedding, plan.token())
    for layer in range(settings.layers(weights.count("blocks"))):
        name = f"blocks.{layer}"
        ports = weights.linear(norm(x, f"{name}.n1"), f"{name}.attn.qkv", 3 * width)
        q, k, v = split_heads(ports, heads)
        mixed = plan.attention(rope(q), rope(k), v, channel=layer)
        x += weights.linear(mixed, f"{name}.attn.out", width)
        u = norm(x, f"{name}.n2")
        gate, up = (weights.linear(u, f"{name}.mlp.{part}", hidden) for part in ("gate", "up"))
        x += weights.linear(silu(gate) * up, f"{name}.mlp.down", width)
    return Description(
        "regex",
        plan.head(norm(x, "norm"), embedding),
        settings.context(_CONTEXT, can_grow=True),
        Tokenizers(("bpe.json", "data/bpe.json"), adapt=_two_sided),
        _defaults,
        two_way=two_way,
    )


def _two_sided(tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, TwoSided) else TwoSided(tokenizer)


def _defaults(tokenizer: Tokenizer) -> Mapping[str, Any]:
    return {
        "template": "{prompt}" + SEP,
        "temperature": 0.0,
        "beams": 8,
        "beam_stop": "heuristic",
        "rank": "regex",
        "max_tokens": 96,
        "stop_tokens": (tokenizer.specials[EOS],),
        "ban_tokens": (tokenizer.specials[PAD], tokenizer.specials[SEP]),
    }
