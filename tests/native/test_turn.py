"""A turn keeps each vector's length, and moves it by a uniform angle in a uniform direction."""

import math

import numpy as np
import pytest

from dunnock import plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import ops
from dunnock.plan.turning import Noise
from support.noise import run_noised
from support.plans import fed

KEY = 0xFEDCBA9876543210
SINKS = 6


@pytest.fixture(params=["native", "numpy"])
def backend(request):
    return NativeBackend(2) if request.param == "native" else NumpyBackend()


def turn_plan(x, **settings):
    op = ops.Turn(**{"site": 0} | settings)
    return plan.Plan({"out": plan.Value(op, (fed(x),), x.shape[1:])})


def turned(backend, x, dose, key=KEY, site=0, **settings):
    noise = Noise(key, [0] * site + [dose])
    return run_noised(backend, turn_plan(x, site=site, **settings), range(len(x)), noise)


def vectors(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def distance_from_uniform(samples):
    """Kolmogorov's statistic, which passes 1.95 once in a thousand times."""
    ordered = np.sort(samples, axis=None)
    return np.abs(ordered - np.linspace(0, 1, ordered.size)).max() * ordered.size**0.5


@pytest.mark.parametrize("size", [2, 3, 7, 16, 33, 64, 577])
def test_native_draws_what_numpy_draws(isa, size):
    x, settings = vectors(20, 3, size + 2), {"site": 4, "first_head": 5, "spared": 2}
    found = turned(NativeBackend(2), x, math.pi, **settings)
    np.testing.assert_allclose(found, turned(NumpyBackend(), x, math.pi, **settings), atol=2e-5)
    assert (found[..., size:] == x[..., size:]).all()
    assert (found[SINKS:] != x[SINKS:]).any(axis=-1).all()


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_lengths_are_preserved(backend, scale):
    x = vectors(50, 4, 37) * np.float32(scale)
    lengths = [np.linalg.norm(each.astype(float), axis=-1) for each in (turned(backend, x, 3), x)]
    np.testing.assert_allclose(*lengths, rtol=1e-6)


@pytest.mark.parametrize("dose", [0.1, 3])
def test_the_mean_angle_is_half_the_dose(backend, dose):
    x = vectors(SINKS + 400, 10, 24)
    y, x = turned(backend, x, dose)[SINKS:].astype(float), x[SINKS:]
    angles = 2 * np.arctan2(np.linalg.norm(y - x, axis=-1), np.linalg.norm(y + x, axis=-1))
    assert angles.mean() == pytest.approx(dose / 2, rel=0.03)
    assert distance_from_uniform(angles / dose) < 1.95


def test_no_direction_is_favoured(isa):
    x = np.zeros((SINKS + 1000, 20, 4), np.float32)
    x[..., 1] = 1
    aside = turned(NativeBackend(2), x, 1)[SINKS:, :, [0, 2, 3]]
    aside /= np.linalg.norm(aside, axis=-1, keepdims=True)
    # On a sphere in three dimensions, the height along any axis is uniform.
    for axis in (*np.eye(3), np.full(3, 3**-0.5)):
        assert distance_from_uniform((aside @ axis + 1) / 2) < 1.95


def test_each_key_position_site_and_head_has_its_own_draw(backend):
    x = np.ones((SINKS + 5, 3, 8), np.float32)
    changes = [{}, {"key": KEY ^ 1}, {"key": KEY ^ 1 << 63}, {"site": 1}, {"first_head": 3}]
    results = np.stack([turned(backend, x, 1, **each)[SINKS:] for each in changes]).reshape(-1, 8)
    assert len(np.unique(results, axis=0)) == len(results)


def test_what_is_left_alone_keeps_its_bits(isa, backend):
    x = vectors(12, 5, 9)
    x[:, 0, 0], x[:, 1], x[:, 2, 3], x[:, 3, 3] = -0.0, -0.0, np.nan, np.inf
    assert turned(backend, x, 0).tobytes() == x.tobytes()
    assert run_noised(backend, turn_plan(x), range(12), None).tobytes() == x.tobytes()
    y = turned(backend, x, 1)
    assert y[:SINKS].tobytes() == x[:SINKS].tobytes()
    assert y[:, 1:4].tobytes() == x[:, 1:4].tobytes()
    assert (y[SINKS:, 4] != x[SINKS:, 4]).all()


BAD_NOISES = {
    "none for a span": [],
    "one too many": [None, None],
    "few doses": [Noise(0, [0.1])],
    "many doses": [Noise(0, [0.1] * 3)],
    "negative dose": [Noise(0, [0, -0.1])],
    "dose past pi": [Noise(0, [0, 3.15])],
    "dose of NaN": [Noise(0, [math.nan, 0])],
}


@pytest.mark.parametrize("name", BAD_NOISES)
def test_bad_noises_leave_the_runner_working(name):
    x, backend = vectors(1, 4), NativeBackend(1)
    whole = turn_plan(x, site=1)
    step = backend.compile(whole), backend.new_cache(whole.layout, 0), [([0], 0, [], 1, 0, 0)]
    with pytest.raises(ValueError, match=r"noise|dose"):
        backend.run_noised(*step, BAD_NOISES[name])
    assert (np.asarray(backend.run_noised(*step, [Noise(0, [0, 1])])["out"]) == x).all()


def test_a_program_with_no_turn_refuses_noise():
    with pytest.raises(ValueError, match="one dose for each site"):
        run_noised(NativeBackend(1), plan.Plan({"out": fed(vectors(1, 4))}), [0], Noise(0, [1]))
