"""llama2.c: Llama with RoPE over adjacent pairs."""

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import silu
from dunnock.families.family import Description, Tokenizers
from dunnock.families.rope import frequencies
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Number
from dunnock.plan import Value

_BOS = 1


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    return "tok_embeddings.weight" in weights and "layers.0.attention.wq.weight" in weights


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    vocabulary, width = settings.embedding_shape(weights.shape("tok_embeddings.weight", 2))
    hidden = settings.size("hidden_dim", weights.shape("layers.0.feed_forward.w1.weight", 2)[0])
    heads = settings.heads(width)
    key_rows = weights.shape("layers.0.attention.wk.weight", 2)[0]
    kv_heads = settings.size("n_kv_heads", max(key_rows * heads // width, 1))
    settings.require(width % (2 * heads) == 0, f"{heads} heads cannot pair up a width of {width}")
    settings.require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} key heads")
    head_size = width // heads
    epsilon = settings.number("norm_eps", 1e-5)
    base = settings.get("rope_theta", Number(0, above_least=True), 10000.0)
    rope = plan.rotary(frequencies(head_size, base), adjacent=True)

    def norm(x: Value, name: str) -> Value:
        return plan.rms_norm(x, weights.vector(f"{name}.weight", width), epsilon)

    embedding = weights.matrix("tok_embeddings.weight", vocabulary, width)
    x = plan.lookup(embedding, plan.token())
    for layer in range(settings.layers(weights.count("layers"))):
        name = f"layers.{layer}"
        u = norm(x, f"{name}.attention_norm")
        q, k, v = (
            weights.linear(u, f"{name}.attention.w{port}", n * head_size).reshape(n, -1)
            for port, n in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        mixed = plan.attention(rope(q), rope(k), v, channel=layer)
        x += weights.linear(mixed, f"{name}.attention.wo", width)
        u = norm(x, f"{name}.ffn_norm")
        gate, up = (weights.linear(u, f"{name}.feed_forward.{w}", hidden) for w in ("w1", "w3"))
        x += weights.linear(silu(gate) * up, f"{name}.feed_forward.w2", width)
    head = weights.head_matrix("output.weight", embedding, tied=True)
    weights.ignore("freqs_(cos|sin|cis)")
    own_names = (f"tok{vocabulary}.bin", f"tok{vocabulary}.model")
    return Description(
        "llama2.c",
        plan.head(norm(x, "norm"), head),
        settings.context(settings.size("max_seq_len"), can_grow=True),
        Tokenizers(
            (*own_names, *(f"data/{n}" for n in own_names), "tokenizer.bin", "tokenizer.model")
        ),
        # Its stories are separated by BOS; only chat turns end on EOS.
        lambda _: {"template": f"{{id:{_BOS}}}{{prompt}}", "stop_tokens": (_BOS,)},
        start_token=_BOS,
    )
