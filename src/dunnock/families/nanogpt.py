"""nanoGPT, and nanoMoE and nanochat-MoE, which are nanoGPT with experts in some layers."""

import glob
from collections.abc import Mapping
from typing import Any

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import ACTIVATIONS
from dunnock.families.blocks import GPT2_HEADS, expert_layer, learned_positions, split_heads
from dunnock.families.family import Description, Tokenizers, plain_continuation
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Choice
from dunnock.text import Tokenizer

_EMBEDDING, _HEAD = "transformer.wte.weight", "lm_head.weight"
_USUAL_HEADS = GPT2_HEADS | {384: 6}
_EXPORT = "nanochat-moe"


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    own_type = checkpoint.settings.get("model_type", _EXPORT) == _EXPORT
    is_foreign = checkpoint.format == "huggingface" and not own_type
    return not is_foreign and all(
        f"transformer.{name}.weight" in weights for name in ("wpe", "h.0.attn.c_attn")
    )


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    table = weights.first(_EMBEDDING, _HEAD) or _EMBEDDING
    vocabulary, width = settings.embedding_shape(weights.shape(table, 2))
    heads = settings.heads(width, _USUAL_HEADS.get(width))
    bias = settings.flag("bias", "transformer.h.0.attn.c_attn.bias" in weights)
    norm_bias = bias or bool(weights.matching(r"transformer\.ln_f\.(bias|beta)"))
    has_experts = bool(weights.matching(r".*\.experts\.c_fc"))
    in_nanochat = checkpoint.format in ("nanochat", "huggingface")
    if has_experts or in_nanochat:
        activation = settings.choice("activation", ACTIVATIONS, "gelu")
    else:
        otherwise = "Before May 2023, and in build-nanogpt, it is --set activation=gelu_tanh."
        activation = settings.assumed("activation", Choice(tuple(ACTIVATIONS)), "gelu", otherwise)

    embedding = weights.embedding(_EMBEDDING, _HEAD, vocabulary, width, tied=True)
    positions, context = learned_positions(settings, weights, "transformer.wpe.weight", width)
    x = plan.lookup(embedding, plan.token()) + positions
    for layer in range(settings.layers(weights.count("transformer.h"))):
        name = f"transformer.h.{layer}"
        u = weights.layer_norm(x, f"{name}.ln_1", bias=norm_bias)
        ports = weights.linear(u, f"{name}.attn.c_attn", 3 * width, bias=bias)
        mixed = plan.attention(*split_heads(ports, heads), channel=layer)
        x += weights.linear(mixed, f"{name}.attn.c_proj", width, bias=bias)
        u = weights.layer_norm(x, f"{name}.ln_2", bias=norm_bias)
        if weights.matching(rf"{name}\.mlp\.(experts|router)\..*"):
            x += expert_layer(u, f"{name}.mlp", settings, weights, bias=bias)
        else:
            inner = weights.linear(u, f"{name}.mlp.c_fc", 4 * width, bias=bias)
            x += weights.linear(
                ACTIVATIONS[activation](inner), f"{name}.mlp.c_proj", width, bias=bias
            )
    weights.ignore(r".*\.attn\.bias")  # a mask, despite its name
    x = weights.layer_norm(x, "transformer.ln_f", bias=norm_bias)
    logits = plan.head(x, weights.head_matrix(_HEAD, embedding, tied=True))

    if in_nanochat:
        tokenizers = Tokenizers(("tokenizer.pkl", "tokenizer/tokenizer.pkl"), or_gpt2=True)
        return Description("nanochat-MoE", logits, context, tokenizers, _question_and_answer)
    dataset = checkpoint.settings.get("dataset")
    is_name = isinstance(dataset, str) and dataset.isprintable() and 0 < len(dataset) < 256
    own_meta = f"data/{glob.escape(str(dataset)) if is_name else '*'}/meta.pkl"
    tokenizers = Tokenizers((own_meta, "meta.pkl", "tokenizer.json", "input.txt"), or_gpt2=True)
    family = "nanoMoE" if has_experts else "nanoGPT"
    return Description(family, logits, context, tokenizers, plain_continuation)


def _question_and_answer(tokenizer: Tokenizer) -> Mapping[str, Any]:
    start = next((name for name in ("<|bos|>", "<|endoftext|>") if name in tokenizer.specials), "")
    template = start + "Question: {prompt}\nAnswer:"
    return {
        "template": template,
        "temperature": 0.0,
        "top_k": 0,
        "max_tokens": 64,
        "stop_tokens": (),
    }
