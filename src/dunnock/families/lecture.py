"""The GPT of the lecture "Let's build GPT", in which each head has matrices of its own."""

from dunnock import plan
from dunnock.checkpoints import Checkpoint
from dunnock.families.activations import relu
from dunnock.families.blocks import learned_positions
from dunnock.families.family import Description, Tokenizers, plain_continuation
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Choice
from dunnock.plan import Floats, Value


def recognises(checkpoint: Checkpoint, weights: Weights) -> bool:
    return "token_embedding_table.weight" in weights and weights.count("blocks.0.sa.heads") > 0


def describe(checkpoint: Checkpoint, settings: Settings, weights: Weights) -> Description:
    vocabulary, width = settings.embedding_shape(weights.shape("token_embedding_table.weight", 2))
    heads = settings.size("n_head", weights.count("blocks.0.sa.heads"))
    size = weights.shape("blocks.0.sa.heads.0.query.weight", 2)[0]
    scaled_by = settings.assumed(
        "scale",
        Choice(("head", "width")),
        "head",
        "If your code divides scores by the root of n_embd, as the video does, --set scale=width.",
    )
    scale = (size if scaled_by == "head" else width) ** -0.5

    def port(u: Value, name: str, which: str) -> Value:
        parts = (weights.floats(f"{name}.{n}.{which}.weight", size, width) for n in range(heads))
        return plan.linear(u, Floats(tuple(parts))).reshape(heads, size)

    table = weights.matrix("token_embedding_table.weight", vocabulary, width)
    positions, context = learned_positions(
        settings, weights, "position_embedding_table.weight", width
    )
    x = plan.lookup(table, plan.token()) + positions
    for layer in range(settings.layers(weights.count("blocks"))):
        name = f"blocks.{layer}"
        u = weights.layer_norm(x, f"{name}.ln1")
        q, k, v = (port(u, f"{name}.sa.heads", which) for which in ("query", "key", "value"))
        mixed = plan.attention(q, k, v, channel=layer, scale=scale)
        x += weights.linear(mixed, f"{name}.sa.proj", width, bias=True)
        u = weights.layer_norm(x, f"{name}.ln2")
        inner = relu(weights.linear(u, f"{name}.ffwd.net.0", 4 * width, bias=True))
        x += weights.linear(inner, f"{name}.ffwd.net.2", width, bias=True)
    weights.ignore(r".*\.tril")
    logits = plan.head(
        weights.layer_norm(x, "ln_f"),
        weights.matrix("lm_head.weight", vocabulary, width),
        weights.vector("lm_head.bias", vocabulary),
    )
    tokenizers = Tokenizers(("meta.pkl", "input.txt"), or_gpt2=True)
    return Description("lecture GPT", logits, context, tokenizers, plain_continuation)
