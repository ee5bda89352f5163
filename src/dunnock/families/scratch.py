"""The GPT of the book "Build a Large Language Model (From Scratch)"."""

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import gelu_tanh
from dunnock.families.blocks import GPT2_HEADS, learned_positions
from dunnock.families.family import Description, Tokenizers, plain_continuation
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    return "pos_emb.weight" in weights and "trf_blocks.0.att.W_query.weight" in weights


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    vocabulary, width = settings.embedding_shape(weights.shape("tok_emb.weight", 2))
    heads = settings.heads(width, GPT2_HEADS.get(width))
    bias = settings.flag("qkv_bias", "trf_blocks.0.att.W_query.bias" in weights)

    embedding = weights.matrix("tok_emb.weight", vocabulary, width)
    positions, context = learned_positions(settings, weights, "pos_emb.weight", width)
    x = plan.lookup(embedding, plan.token()) + positions
    for layer in range(settings.layers(weights.count("trf_blocks"))):
        name = f"trf_blocks.{layer}"
        u = weights.layer_norm(x, f"{name}.norm1")
        q, k, v = (
            weights.linear(u, f"{name}.att.W_{port}", width, bias=bias).reshape(heads, -1)
            for port in ("query", "key", "value")
        )
        mixed = plan.attention(q, k, v, channel=layer)
        x += weights.linear(mixed, f"{name}.att.out_proj", width, bias=True)
        u = weights.layer_norm(x, f"{name}.norm2")
        inner = gelu_tanh(weights.linear(u, f"{name}.ff.layers.0", 4 * width, bias=True))
        x += weights.linear(inner, f"{name}.ff.layers.2", width, bias=True)
    weights.ignore(r".*\.att\.mask")
    head = weights.head_matrix("out_head.weight", embedding, tied=False)
    logits = plan.head(weights.layer_norm(x, "final_norm"), head)
    tokenizers = Tokenizers(("tokenizer.json",), or_gpt2=True)
    return Description("LLMs-from-scratch", logits, context, tokenizers, plain_continuation)
