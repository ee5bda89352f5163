"""Eight bits for plans of any shape."""

import numpy as np
import pytest

from dunnock import plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import ops, passes
from dunnock.quantise import int8
from support.plans import run, scan

IDS = [63, 5, 40, 5, 17]


def matrix(rows=64, seed=0):
    return plan.Floats((np.random.default_rng(seed).normal(size=(rows, 64)).astype("f") / 8,))


def at_8_bits(value, backend):
    body = int8.round_body(passes.optimise(plan.Plan({"out": value})))
    span = (list(range(len(IDS))), 0, [0], len(IDS), 0, 0)
    program = backend.compile(int8.head_probe(body, IDS))
    probed = backend.run(program, backend.new_cache(body.layout, 1, 1), [span])
    return int8.round_head(body, probed), probed


def formats(whole):
    matrices = {each for value in whole.nested_values for each in ops.matrices_of(value.op)}
    return sorted(type(each).__name__ for each in matrices)


TABLE = matrix()
X = plan.lookup(TABLE, plan.token())
CASES = {
    "bigram": (X, ["Floats"]),
    "tied": (plan.head(X, TABLE), ["Int8"]),
    "two heads": (plan.head(X, TABLE) + plan.head(X * X, matrix(seed=1)), ["Int8"] * 2),
    "cache beside the head": (plan.head(X, TABLE) + plan.shift(X, channel=0), ["Int8"]),
    "linear in a scan": (
        plan.head(scan(lambda s, x: (plan.linear(s + x, matrix(seed=1)) / 2,) * 2, 64, X), TABLE),
        ["Int8"] * 2,
    ),
    "head in a scan": (
        scan(lambda s, x: (plan.head(s + x, matrix(seed=1)), x), 64, X),
        ["Floats", "Int8"],
    ),
}


@pytest.mark.parametrize("backend", [NativeBackend(1), NumpyBackend()], ids=["native", "numpy"])
@pytest.mark.parametrize("name", CASES)
def test_any_plan_is_rounded(name, backend):
    value, expected = CASES[name]
    rounded, _ = at_8_bits(value, backend)
    assert formats(rounded) == expected
    np.testing.assert_allclose(run(rounded, 20, backend), run(value, 20, backend), atol=0.015)


def test_the_probe_sees_the_real_ids_wherever_the_token_goes():
    previous = plan.apply("to_float", plan.shift(plan.token(), channel=0))
    _, probed = at_8_bits(plan.head(X + previous, TABLE), NativeBackend(1))
    expected = TABLE.parts[0][IDS] + np.array([-1, *IDS[:-1]], "f")[:, None]
    np.testing.assert_array_equal(probed["head 0"], expected)


def test_a_router_stays_as_stored_behind_a_softmax_and_beside_a_sibling():
    best, _ = plan.top_k(plan.softmax(plan.linear(X, router := matrix(40))), 1)
    rounded, _ = at_8_bits(plan.linear(X, matrix(seed=1)) * best, NativeBackend(1))
    linears = {value.op.matrix for value in rounded.values if isinstance(value.op, ops.Linear)}
    assert [type(each) for each in linears - {router}] == [plan.Int8]
    assert router in linears
