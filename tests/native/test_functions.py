"""A map's exact and transcendental functions, over the whole range of floats, against PyTorch."""

import numpy as np
import pytest
import torch

from dunnock import plan
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import passes
from support.plans import fed, run

EDGES = [
    0,
    1e-45,
    1e-38,
    0.5,
    1,
    1.5,
    2,
    2.5,
    3,
    88.7,
    88.8,
    104,
    2**23 + 1,
    3.4e38,
    np.inf,
    np.nan,
]
EDGES = np.array([*EDGES, *(-np.array(EDGES))], np.float32)
RANDOM = np.random.default_rng(0)
EVERYWHERE = np.concatenate(
    [
        EDGES,
        np.arange(0, 2**32, 214_751).astype(np.uint32).view(np.float32),
        RANDOM.uniform(-105, 105, 10_000).astype(np.float32),
        RANDOM.uniform(-4, 4, 20_001).astype(np.float32),
    ]
)
# Each with its limit, in units in the last place.
UNARY = {
    "abs": (torch.abs, 0),
    "round": (torch.round, 0),
    "floor": (torch.floor, 0),
    "sqrt": (torch.sqrt, 0),
    "exp": (torch.exp, 2),
    "expm1": (torch.expm1, 2),
    "log": (torch.log, 2),
    "log1p": (torch.log1p, 2),
    "erf": (torch.erf, 3),
    "softplus": (lambda x: torch.logaddexp(x, torch.zeros_like(x)), 3),
}
BINARY = {
    "power": (torch.pow, 1),
    "atan2": (torch.atan2, 2),
    "maximum": (torch.maximum, 0),
    "minimum": (torch.minimum, 0),
    "less": (torch.lt, 0),
    "less_equal": (torch.le, 0),
    "equal": (torch.eq, 0),
}


def assert_within(got, expected, ulps):
    expected = expected.float().numpy()
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(got[finite], expected[finite], ulps)


@pytest.mark.parametrize("name", UNARY)
def test_unary(isa, name):
    function, ulps = UNARY[name]
    got = run(plan.apply(name, fed(EVERYWHERE[None])), 1)[0]
    assert_within(got, function(torch.tensor(EVERYWHERE).double()), ulps)


@pytest.mark.parametrize("name", BINARY)
def test_binary(isa, name):
    function, ulps = BINARY[name]
    x = np.concatenate([EDGES, 4 * np.random.default_rng(1).normal(size=70)], dtype=np.float32)
    got = run(plan.apply(name, fed(x[None, :, None]), fed(x[None])), 1)[0]
    wide = torch.tensor(x).double()
    assert_within(got, function(wide[:, None], wide), ulps)


@pytest.mark.parametrize("power", [1, 2, 3, 0.5, -0.5, -1, -2, 1.7, 0])
def test_folding_keeps_powers_as_pytorch_has_them(power):
    x = np.array([[0, 0.3, -1.7, 2, 1e5, np.inf, np.nan]], np.float32)
    folded = passes.fold(plan.Plan({"out": plan.apply("power", fed(x), power)}))
    assert_within(run(folded, 1), torch.tensor(x).double() ** float(np.float32(power)), 2)


def test_where_hides_the_other_side(isa):
    tests, poison = [[0, 2, -1, np.nan, 0]], [[np.nan, 1, 2, 3, np.inf]]
    value = plan.apply("where", fed(tests), fed(poison), fed([[7, np.nan, -np.inf, 0, 8]]))
    for backend in (None, NumpyBackend()):
        assert run(value, 1, backend).tolist() == [[7, 1, 2, 3, 8]]


def test_to_int_truncates(isa):
    whole = plan.apply("to_int", fed([[-2.7, -0.5, 0.9, 5, 2**30]]))
    value = passes.optimise(plan.Plan({"out": plan.apply("to_float", whole)}))
    for backend in (None, NumpyBackend()):
        assert run(value, 1, backend).tolist() == [[-2, 0, 0, 5, 2**30]]
