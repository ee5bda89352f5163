"""Parts that several families share."""

import numpy as np

from dunnock import plan
from dunnock.families.activations import gelu
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights
from dunnock.options import Integer
from dunnock.plan import Floats, Value

# PyTorch's RMSNorm, given no epsilon, takes that of float32.
DEFAULT_RMS_EPSILON = float(np.finfo(np.float32).eps)
GPT2_HEADS = {768: 12, 1024: 16, 1280: 20, 1600: 25}  # by width


def split(x: Value, parts: int) -> list[Value]:
    size = x.size // parts
    return [x[part * size : (part + 1) * size] for part in range(parts)]


def split_heads(fused: Value, heads: int) -> list[Value]:
    """Queries, keys and values, from one product that holds them in that order."""
    return [port.reshape(heads, -1) for port in split(fused, 3)]


def learned_positions(
    settings: Settings, weights: Weights, name: str, width: int
) -> tuple[Value, int]:
    """The position's embedding, and the context."""
    stored = weights.shape(name, 2)[0]
    trained = settings.get("block_size", Integer(1, stored), stored)
    embedded = plan.lookup(weights.matrix(name, stored, width), plan.position())
    return embedded, settings.context(trained, can_grow=False)


def expert_layer(x: Value, name: str, settings: Settings, weights: Weights, *, bias: bool) -> Value:
    """nanoMoE's: a softmax over the router's best k weighs those experts' MLPs."""
    count, _, hidden = weights.shape(f"{name}.experts.c_fc", 3)
    count = settings.size("n_exp", count)
    k = settings.assumed(
        "top_k", Integer(1, count), min(2, count), "Pass --set top_k=N to change it."
    )
    settings.assume(
        "Expert capacity is not applied: no token is dropped from its experts, where the training "
        "code drops some when one expert is crowded."
    )
    if f"{name}.router.w_noise.weight" in weights:
        weights.ignore(f"{name}.router.w_noise.weight")
        settings.assume("The router's noise is left out, so that one seed gives one text.")
    scores, chosen = plan.top_k(weights.linear(x, f"{name}.router.w_g", count), k)

    def products(x: Value, part: str, inputs: int, outputs: int) -> Value:
        stacked = weights.floats(f"{name}.experts.c_{part}", count, inputs, outputs)
        matrices = [Floats((stacked.item(expert).transposed(),)) for expert in range(count)]
        biases = weights.vector(f"{name}.experts.{part}_bias", count, 1, outputs) if bias else None
        return plan.experts(
            x, chosen, matrices, None if biases is None else biases.reshape(count, -1)
        )

    each = products(gelu(products(x, "fc", x.size, hidden)), "proj", hidden, x.size)  # [k, width]
    first, *rest = split((each * plan.softmax(scores).reshape(k, 1)).reshape(-1), k)
    return sum(rest, first)
