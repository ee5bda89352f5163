"""Hugging Face's Llama, and the three that differ from it in details: Mistral, Qwen2 and Qwen3."""

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families import huggingface
from dunnock.families.activations import ACTIVATIONS
from dunnock.families.family import Description
from dunnock.families.rope import configured_rotary
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Choice, Integer, Several
from dunnock.plan import Value

# Where a config is silent, transformers' own defaults apply.
_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
_WINDOW = 4096
_HEAD = "lm_head.weight"


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    return huggingface.is_of_type(checkpoint, *_CONTEXTS)


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    kind = checkpoint.settings["model_type"]
    width, hidden = settings.size("hidden_size"), settings.size("intermediate_size")
    layers, heads = settings.size("num_hidden_layers"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    head_size = settings.size("head_dim", 128 if kind == "qwen3" else max(width // heads, 1))
    settings.require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} key heads")
    epsilon = settings.number("rms_norm_eps", 1e-6)
    activation = ACTIVATIONS[settings.choice("hidden_act", ACTIVATIONS, "silu")]
    output_bias = kind in ("llama", "qwen3") and settings.flag("attention_bias", False)
    input_bias = output_bias or (kind == "qwen2" and settings.flag("attention_bias", True))
    mlp_bias = kind == "llama" and settings.flag("mlp_bias", False)
    trained = settings.size("max_position_embeddings", _CONTEXTS[kind])
    context = settings.context(trained, can_grow=True)
    window, windowed_layers = _windows(kind, settings, layers)
    prefix = "" if "embed_tokens.weight" in weights else "model."
    tied, vocabulary = settings.flag("tie_word_embeddings", False), settings.size("vocab_size")
    embedding = weights.embedding(
        f"{prefix}embed_tokens.weight", _HEAD, vocabulary, width, tied=tied
    )
    rope = configured_rotary(settings, head_size, trained)

    def norm(x: Value, name: str) -> Value:
        return plan.rms_norm(x, weights.vector(f"{name}.weight", x.shape[-1]), epsilon)

    def attention(x: Value, name: str, layer: int) -> Value:
        q, k, v = (
            weights.linear(x, f"{name}.{port}_proj", n * head_size, bias=input_bias).reshape(n, -1)
            for port, n in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        if kind == "qwen3":
            q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
        own_window = window if layer in windowed_layers else None
        mixed = plan.attention(rope(q), rope(k), v, channel=layer, window=own_window)
        return weights.linear(mixed, f"{name}.o_proj", width, bias=output_bias)

    def mlp(x: Value, name: str) -> Value:
        gate = weights.linear(x, f"{name}.gate_proj", hidden, bias=mlp_bias)
        up = weights.linear(x, f"{name}.up_proj", hidden, bias=mlp_bias)
        return weights.linear(activation(gate) * up, f"{name}.down_proj", width, bias=mlp_bias)

    x = plan.lookup(embedding, plan.token())
    for layer in range(layers):
        name = f"{prefix}layers.{layer}"
        x += attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer)
        x += mlp(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
    head = weights.head_matrix(_HEAD, embedding, tied=tied)
    weights.ignore(r".*rotary_emb\.inv_freq")
    logits = plan.head(norm(x, f"{prefix}norm"), head)
    return huggingface.description(checkpoint, settings, logits, context)


def _windows(kind: str, settings: Settings, layers: int) -> tuple[int | None, range | set[int]]:
    """The sliding window, and the layers that have it."""
    window, first = None, 0
    if kind != "llama":
        is_recorded = "sliding_window" in settings
        window = settings.optional_size("sliding_window") if is_recorded else _WINDOW
    if kind in ("qwen2", "qwen3"):
        window = window if settings.flag("use_sliding_window", False) else None
        first = settings.get("max_window_layers", Integer(0), 28)
    if not settings.is_given("layer_types"):
        return window, range(first, layers)
    types = settings.get("layer_types", Several(Choice(("full_attention", "sliding_attention"))))
    settings.require(len(types) == layers, f"it has {layers} layers but {len(types)} layer_types")
    sliding = {layer for layer, name in enumerate(types) if name == "sliding_attention"}
    settings.require(window or not sliding, "it has sliding layers, but no sliding_window in use")
    return window, sliding
