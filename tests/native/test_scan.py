"""Scans, against PyTorch's GRU, closed forms and the NumPy back end."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dunnock import plan
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import Value, ops, passes
from dunnock.plan.printing import describe
from support.plans import fed, run, scan

WIDTH = 12
X = np.random.default_rng(0).normal(size=(9, WIDTH)).astype(np.float32)


def test_a_gru(isa):
    torch.manual_seed(0)
    gru = torch.nn.GRU(WIDTH, 50).requires_grad_(False)
    w_x, w_h, b_x, b_h = (each.numpy() for each in gru.parameters())

    def step(h, x):
        r, z, n = (
            plan.linear(h, plan.Floats((w_h[at : at + 50],)), b_h[at : at + 50])
            for at in (0, 50, 100)
        )
        reset, keep = plan.apply("sigmoid", x[:50] + r), plan.apply("sigmoid", x[50:100] + z)
        new = plan.apply("tanh", x[100:] + reset * n)
        return (new + keep * (h - new),) * 2

    whole = plan.Plan({"out": scan(step, 50, plan.linear(fed(X), plan.Floats((w_x,)), b_x))})
    optimised = passes.optimise(whole)
    body = [line for line in describe(optimised).splitlines() if line.startswith(" ")]
    assert sum("linear(" in line for line in body) == 1
    assert sum("sigmoid(add(" in line for line in body) == 2
    for each in (whole, optimised):
        for backend in (None, NumpyBackend()):
            np.testing.assert_allclose(run(each, 9, backend), gru(torch.tensor(X))[0], atol=1e-6)


def concat(*pieces):
    return Value(ops.Concat(), pieces, (sum(piece.size for piece in pieces),))


BEFORE = np.pad(X, [(2, 0), (0, 0)])
BODIES = {
    "sum": (WIDTH, lambda s, x: (s + x,) * 2, X.cumsum(0)),
    "the old state": (WIDTH, lambda s, x: (s, s + x), X.cumsum(0) - X),
    "the operand": (WIDTH, lambda s, x: (s, x), BEFORE[1:-1]),
    "old after new": (WIDTH, lambda s, x: ((new := s + x) - s, new), X),
    "register": (2 * WIDTH, lambda s, x: (s[WIDTH:], concat(x, s[:WIDTH])), BEFORE[:-2]),
    "constant": (1, lambda s, x: (s * x, plan.constant([2])), 2 * X * (np.arange(9) > 0)[:, None]),
}


@pytest.mark.parametrize("name", BODIES)
def test_state_is_replaced_only_after_it_is_read(name):
    size, step, expected = BODIES[name]
    for backend in (None, NumpyBackend()):
        np.testing.assert_allclose(run(scan(step, size, fed(X)), 9, backend), expected, atol=1e-6)


def matrix(seed):
    return plan.Floats((np.random.default_rng(seed).normal(size=(WIDTH, WIDTH)).astype("f") / 4,))


STEPS = {
    "mix": lambda a, b, n: plan.apply("tanh", a + b),
    "view": lambda a, b, n: a.reshape(3, 4).reshape(-1),
    "first": lambda a, b, n: plan.apply("sigmoid", a[:1]) * b,
    "turn": lambda a, b, n: concat(a[5:], b[:5]),
    "reverse": lambda a, b, n: a[::-1],
    "linear": lambda a, b, n: plan.linear(a, matrix(n)),
    "experts": lambda a, b, n: plan.experts(
        a, plan.top_k(b[:2], 1)[1], [matrix(n), matrix(n + 1)]
    ).reshape(-1),
    "norm": lambda a, b, n: plan.rms_norm(a, None, 1.0),
}
BACK = st.integers(1, 3)


@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), BACK, BACK), max_size=7), BACK, BACK)
def test_random_bodies(recipe, result, state):
    def step(*ports):
        values = list(ports[::-1])
        for number, (name, first, second) in enumerate(recipe):
            values.append(STEPS[name](values[-first], values[-second], number))
        return values[-result], values[-state]

    whole = plan.Plan({"out": scan(step, WIDTH, fed(X), plan.constant(X[0]))})
    expected = run(whole, 9, NumpyBackend())
    for each in (whole, passes.optimise(whole)):
        np.testing.assert_allclose(run(each, 9), expected, rtol=1e-4, atol=1e-4)


def test_bad_bodies_are_refused():
    bodies = [
        lambda s, x: (plan.lookup(matrix(0), plan.apply("to_int", x[:1] + 99)), s),
        lambda s, x: (plan.shift(x, channel=0), s),
        lambda s, x: (scan(lambda s, x: (x, s), 1, x), s),
        lambda s, x: (plan.apply("to_float", plan.token()), s),
        lambda s, x: (Value(ops.Port(2), (), (WIDTH,)), s),
        lambda s, x: (x, x[:3] + s[:3]),
    ]
    for step in bodies:
        with pytest.raises(ValueError, match=r"\w"):
            run(scan(step, WIDTH, fed(X)), 2)
