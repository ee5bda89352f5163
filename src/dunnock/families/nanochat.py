"""nanochat, in every generation. Its tensors show which parts it has, and so which constants."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import ACTIVATIONS, sigmoid, tanh
from dunnock.families.blocks import DEFAULT_RMS_EPSILON, expert_layer
from dunnock.families.family import Description, Tokenizers
from dunnock.families.rope import ROPE_SETTING, frequencies
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Number, Text
from dunnock.plan import Floats, Value
from dunnock.text import Tokenizer

_CAP = Number(1e-30, 1e30)  # within float32
_BIGRAM_MULTIPLIERS = (36313, 27191)


class _Generation(NamedTuple):
    rope_base: float
    qk_scale: float
    gate_range: float
    short_window: int


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    has_own_keys = "transformer.h.0.attn.c_q.weight" in weights
    return has_own_keys and checkpoint.format != "huggingface"


def _generation(weights: Weights, trained: int) -> _Generation:
    def window(divisor: int) -> int:
        return -(-trained // divisor // 128) * 128

    if "smear_gate.weight" in weights:
        return _Generation(1e5, 1.2, 3, window(4))
    gates = weights.matching(r".*\.ve_gate\.weight")
    if gates and weights.shape(gates[0][0], 2)[1] == 12:
        return _Generation(1e5, 1.15, 3, window(3))
    return _Generation(1e4, 1, 2, trained // 2)


def _norm(x: Value) -> Value:
    return plan.rms_norm(x, None, DEFAULT_RMS_EPSILON)


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    rows, width = weights.shape("transformer.wte.weight", 2)  # padded, in later generations
    vocabulary, width = settings.embedding_shape((rows, width))
    settings.require(vocabulary <= rows, f"vocab_size is {vocabulary}, but it has {rows} rows")
    layers = settings.layers(weights.count("transformer.h"))
    heads = settings.heads(width, None if width % 128 else width // 128)
    size = width // heads
    key_rows = weights.shape("transformer.h.0.attn.c_k.weight", 2)[0]
    kv_heads = settings.size("n_kv_head", max(key_rows // size, 1))
    settings.require(heads % kv_heads == 0 and size % 2 == 0, f"it cannot have {heads} heads")
    trained = settings.size("sequence_len")
    generation = _generation(weights, trained)
    has_gates = bool(weights.matching(r".*\.ve_gate\.weight"))
    # Windows came with the lambdas. Only a meta file can say that a model has none.
    if "resid_lambdas" in weights and "n_layer" not in checkpoint.settings:
        otherwise = "For a model without sliding windows, pass --set window_pattern=L."
        pattern = settings.assumed("window_pattern", Text(), "SSSL", otherwise)
    else:
        pattern = settings.get("window_pattern", Text(), "L")
    settings.require(set(pattern.upper()) <= {"S", "L"}, "window_pattern may hold only S and L")
    if has_gates and generation.gate_range == 2:
        cap = settings.assumed(
            "softcap", _CAP, 15, "From 2 to 8 March 2026 it was --set softcap=20."
        )
    else:
        cap = settings.get("softcap", _CAP, 15)
    has_experts = bool(weights.matching(r".*\.experts\.c_fc"))
    activation = ACTIVATIONS[
        settings.choice("activation", ACTIVATIONS, "gelu" if has_experts else "relu2")
    ]
    base = settings.get("rope_base", ROPE_SETTING, generation.rope_base)
    rope = plan.rotary(-frequencies(size, base), adjacent=False)  # it turns the other way
    token, channels = plan.token(), itertools.count()

    def table(name: str, columns: int) -> Floats:
        return Floats((weights.floats(name, rows, columns).first_rows(vocabulary),))

    def gate(x: Value, name: str, count: int) -> Value:
        return sigmoid(weights.linear(x[: weights.shape(f"{name}.weight", 2)[1]], name, count))

    def attention(u: Value, name: str, layer: int) -> Value:
        q, k, v = (
            weights.linear(u, f"{name}.c_{port}", n * size).reshape(n, size)
            for port, n in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        if has_gates and layer % 2 == (layers - 1) % 2:
            own = plan.lookup(table(f"value_embeds.{layer}.weight", v.size), token).reshape(
                -1, size
            )
            v += generation.gate_range * gate(u, f"{name}.ve_gate", kv_heads).reshape(-1, 1) * own
        q, k = (_norm(rope(each)) * generation.qk_scale for each in (q, k))
        short = pattern[layer % len(pattern)].upper() == "S" and layer < layers - 1
        earlier = generation.short_window if short else trained
        mixed = plan.attention(q, k, v, channel=next(channels), window=earlier + 1)
        return weights.linear(mixed, f"{name}.c_proj", width)

    def mlp(u: Value, name: str) -> Value:
        if f"{name}.experts.c_fc" in weights:
            return expert_layer(u, name, settings, weights, bias=False)
        inner = activation(weights.linear(u, f"{name}.c_fc", 4 * width))
        return weights.linear(inner, f"{name}.c_proj", width)

    x = _norm(plan.lookup(table("transformer.wte.weight", width), token))
    if "smear_gate.weight" in weights:
        smear = weights.vector("smear_lambda", 1) * gate(x, "smear_gate", 1)
        x += smear * plan.shift(x, channel=next(channels))
    # What is blended into the input of every layer, with a weight for each.
    blended = {"x0_lambdas": x} if weights.first("resid_lambdas", "x0_lambdas") else {}
    if "bigram_lambdas" in weights:
        blended["bigram_lambdas"] = _bigram(weights, token, next(channels), width)
    outputs = []
    for layer in range(layers):
        x *= weights.vector("resid_lambdas", layers)[layer] if blended else 1
        for name, value in blended.items():
            x += value * weights.vector(name, layers)[layer]
        x += attention(_norm(x), f"transformer.h.{layer}.attn", layer)
        x += mlp(_norm(x), f"transformer.h.{layer}.mlp")
        outputs.append(x)
    if weights.first("backout_lambda", "smear_gate.weight"):
        x -= weights.vector("backout_lambda", 1) * outputs[layers // 2]
    logits = cap * tanh(plan.head(_norm(x), table("lm_head.weight", width)) / cap)
    tokenizers = Tokenizers(("tokenizer/tokenizer.pkl", "tokenizer.pkl"), or_gpt2=has_experts)
    context = settings.context(trained, can_grow=True)
    return Description("nanochat", logits, context, tokenizers, _defaults)


def _bigram(weights: Weights, token: Value, channel: int, width: int) -> Value:
    """The table's last row is for the first token, which has no pair."""
    name = "bigram_embed.embed.weight"
    rows = weights.shape(name, 2)[0]
    pair = dict(zip((token, plan.shift(token, channel=channel)), _BIGRAM_MULTIPLIERS, strict=True))
    return plan.lookup(weights.matrix(name, rows, width), plan.hashed(pair, max(rows - 1, 1)))


def _defaults(tokenizer: Tokenizer) -> Mapping[str, Any]:
    start = [name for name in ("<|bos|>", "<|endoftext|>") if name in tokenizer.specials][:1]
    stops = [name for name in (*start, "<|assistant_end|>") if name in tokenizer.specials]
    return {
        "template": "".join(start) + "{prompt}",
        "stop_tokens": tuple(tokenizer.specials[name] for name in stops),
    }
