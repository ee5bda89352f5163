"""The trained network as a plan, in the form that `store.DraftHead` describes."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dunnock import plan
from dunnock.plan import Floats, Plan, Value, apply, ops
from dunnock.plan.passes import optimise
from dunnock.quantise import int8
from dunnock.tools.draft_training.network import (
    EPSILON,
    HEAD_SIZE,
    WINDOW,
    Network,
    rope_frequencies,
)


def _array(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().cpu().numpy()


def _matrix(*side_by_side: Tensor) -> Floats:
    return Floats((np.hstack([_array(each) for each in side_by_side]),))


def _normed(x: Value) -> Value:
    return plan.rms_norm(x, None, EPSILON)


def as_plan(network: Network) -> Plan:
    """In float32."""
    mean, deviation = _array(network.mean), _array(network.deviation)
    given, embeddings = plan.given(len(mean) + 2), Floats((_array(network.embeddings),))
    hint, matched = given[-2:-1].reshape(), given[-1:].reshape()
    inputs = (
        (given[:-2] - mean) / deviation,
        plan.lookup(embeddings, plan.token()),
        plan.lookup(embeddings, apply("to_int", hint)) * apply("minimum", matched, 1),
    )
    x = plan.linear(
        Value(ops.Concat(), inputs, (sum(each.size for each in inputs),)),
        _matrix(network.of_features.weight, network.of_token.weight, network.of_hint.weight),
    )
    x += plan.lookup(_matrix(network.of_match), apply("to_int", matched))

    qkv = plan.linear(_normed(x), _matrix(network.qkv.weight))
    queries, keys, values = (each.reshape(-1, HEAD_SIZE) for each in _split(qkv, 3))
    rope = plan.rotary(_array(rope_frequencies()), adjacent=False)
    attended = plan.attention(rope(queries), rope(keys), values, channel=0, window=WINDOW)
    x += plan.linear(attended, _matrix(network.merge.weight))
    gate, value = _split(plan.linear(_normed(x), _matrix(network.up.weight)), 2)
    x = _normed(x + plan.linear(apply("silu", gate) * value, _matrix(network.down.weight)))

    forecast = plan.linear(x, _matrix(network.forecast.weight), _array(network.forecast_bias))
    # On the model's own scale, which a repetition penalty depends on.
    logits = plan.linear(forecast, _matrix(network.output), _array(network.bias) + network.level)
    best = Value(ops.Reduce("max"), (logits,), ())
    total = best + apply("log", Value(ops.Reduce("sum"), (apply("exp", logits - best),), ()))
    rivals = plan.linear(x, _matrix(network.rivals), _array(network.rivals_bias)) + total
    return Plan({"logits": logits, "rivals": rivals, "features": forecast * deviation + mean})


def narrowed(exact: Plan) -> Plan:
    """At 8 bits. Its inputs are all standardised, so no column needs to be kept apart."""
    rounded = int8.round_body(optimise(exact))
    table = next(value.op.matrix for value in rounded.values if isinstance(value.op, ops.Lookup))
    assert isinstance(table, Floats)
    narrow = ops.Lookup(int8.rounded(table))

    def rule(_: Value, value: Value) -> Value:
        is_table = isinstance(value.op, ops.Lookup) and value.op.matrix is table
        return Value(narrow, value.operands, value.shape) if is_table else value

    return rounded.rewritten(rule)


def _split(x: Value, parts: int) -> list[Value]:
    size = x.size // parts
    return [x[start : start + size] for start in range(0, x.size, size)]
