"""Hugging Face's GPT-2. Its block matrices are stored as [inputs, outputs]."""

import functools

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families import huggingface
from dunnock.families.activations import ACTIVATIONS
from dunnock.families.blocks import split_heads
from dunnock.families.family import Description
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    return huggingface.is_of_type(checkpoint, "gpt2")


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    width, heads = settings.size("n_embd", 768), settings.size("n_head", 12)
    settings.require(width % heads == 0, f"{heads} heads do not divide a width of {width}")
    hidden = settings.size("n_inner", 4 * width)
    positions = settings.size("n_positions", 1024)
    epsilon = settings.number("layer_norm_epsilon", 1e-5)
    activation = ACTIVATIONS[settings.choice("activation_function", ACTIVATIONS, "gelu_new")]
    scale = (width // heads) ** -0.5 if settings.flag("scale_attn_weights", True) else 1.0
    scale_by_depth = settings.flag("scale_attn_by_inverse_layer_idx", False)
    prefix = "" if "wte.weight" in weights else "transformer."
    linear = functools.partial(weights.linear, bias=True, transposed=True)
    norm = functools.partial(weights.layer_norm, epsilon=epsilon)

    tied, vocabulary = (
        settings.flag("tie_word_embeddings", True),
        settings.size("vocab_size", 50257),
    )
    embedding = weights.embedding(
        f"{prefix}wte.weight", "lm_head.weight", vocabulary, width, tied=tied
    )
    x = plan.lookup(embedding, plan.token())
    x += plan.lookup(weights.matrix(f"{prefix}wpe.weight", positions, width), plan.position())
    for layer in range(settings.size("n_layer", 12)):
        name = f"{prefix}h.{layer}"
        ports = linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn", 3 * width)
        q, k, v = split_heads(ports, heads)
        own_scale = scale / (layer + 1) if scale_by_depth else scale
        mixed = plan.attention(q, k, v, channel=layer, scale=own_scale)
        x += linear(mixed, f"{name}.attn.c_proj", width)
        inner = linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", hidden)
        x += linear(activation(inner), f"{name}.mlp.c_proj", width)
    head = weights.head_matrix("lm_head.weight", embedding, tied=tied)
    weights.ignore(r".*\.attn\.(bias|masked_bias)")  # masks, despite their names
    logits = plan.head(norm(x, f"{prefix}ln_f"), head)
    context = settings.context(positions, can_grow=False)
    return huggingface.description(checkpoint, settings, logits, context)
