"""llama2.c: Llama with RoPE over adjacent pairs."""

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import silu
from dunnock.families.family import Description
from dunnock.families.rope import frequencies
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Number
from dunnock.plan import Value

_BOS = 1


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.format == "llama2.c"


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    width, hidden = settings.size("dim"), settings.size("hidden_dim")
    heads, vocabulary = settings.size("n_heads"), settings.size("vocab_size")
    kv_heads = settings.size("n_kv_heads", heads)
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
    for layer in range(settings.size("n_layers")):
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
    own_names = (f"tok{vocabulary}.bin", f"tok{vocabulary}.model")
    return Description(
        "llama2.c",
        plan.head(norm(x, "norm"), head),
        settings.context(settings.size("max_seq_len"), can_grow=True),
        # Its stories are separated by BOS; only chat turns end on EOS.
        {"template": f"{{id:{_BOS}}}{{prompt}}", "stop_tokens": (_BOS,)},
        start_token=_BOS,
        tokenizer_files=(
            *own_names,
            *(f"data/{name}" for name in own_names),
            "tokenizer.bin",
            "tokenizer.model",
        ),
    )
