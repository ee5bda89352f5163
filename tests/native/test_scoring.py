"""Attention with scoring, against whole matrices of scores in float64."""

import numpy as np
import pytest

from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import Value, ops
from support.plans import fed, run

ROWS, HEADS, GROUPS, SIZE = 530, 4, 2, 10  # more rows than one chunk of a map
RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.normal(size=(ROWS, n, SIZE)).astype("f") for n in (HEADS, GROUPS, GROUPS))
BY_DISTANCE = RANDOM.normal(size=(HEADS, 45)).astype("f")
BY_POSITIONS = RANDOM.normal(size=(HEADS, ROWS, ROWS)).astype("f")
DISTANCES = np.subtract.outer(np.arange(ROWS), np.arange(ROWS))


def scoring(*program, **settings):
    return ops.Scoring(
        ops.Map(tuple(ops.Instruction(f, tuple(a)) for f, *a in program)), **settings
    )


# Each with its formula, of the product, q [heads, rows, 1, size] and k [heads, 1, rows, size].
CASES = {
    "capped": (
        scoring(
            ("divide", 0, 1), ("tanh", 2), ("multiply", 3, 1), tables=(np.full((1, 1), 2, "f"),)
        ),
        lambda s, q, k: 2 * np.tanh(s / 2),
    ),
    "tables": (
        scoring(("add", 0, 1), ("multiply", 3, 2), tables=(BY_DISTANCE, BY_POSITIONS)),
        lambda s, q, k: (s + BY_DISTANCE[:, DISTANCES.clip(0, 44)]) * BY_POSITIONS,
    ),
    "a mask over whole segments": (
        scoring(("add", 0, 1), tables=(np.array([[0] * 9 + [-np.inf]], "f"),)),
        lambda s, q, k: np.where(DISTANCES < 9, s, -np.inf),
    ),
    "terms": (
        scoring(("multiply", 1, 4), ("subtract", 2, 3), ("add", 5, 6), ("add", 0, 7), terms=2),
        lambda s, q, k: s + q[..., -2] * k[..., -1] + q[..., -1] - k[..., -2],
    ),
    "sinks": (
        scoring(("copy", 0), sinks=np.array([-np.inf, -1, 3, 200], "f")),
        lambda s, q, k: s,
    ),
    "no softmax": (
        scoring(("sigmoid", 0), ("multiply", 2, 1), tables=(BY_POSITIONS[:1] / 30,), softmax=False),
        lambda s, q, k: BY_POSITIONS[:1] / 30 / (1 + np.exp(-s)),
    ),
}


def attention(scoring, window=None):
    return Value(ops.Attention(0, 0.3, window, scoring), (fed(Q), fed(K), fed(V)), (HEADS, SIZE))


@pytest.mark.parametrize(
    ("name", "window"), [*((name, None) for name in CASES), ("tables", 70), ("terms", 37)]
)
def test_scoring(isa, name, window):
    scoring, formula = CASES[name]
    q, k, v = (x.astype(float).repeat(HEADS // x.shape[1], 1).swapaxes(0, 1) for x in (Q, K, V))
    size = SIZE - scoring.terms
    product = 0.3 * q[..., :size] @ k[..., :size].swapaxes(1, 2)
    weights = formula(product, q[:, :, None], k[:, None])
    weights = np.exp(weights) if scoring.softmax else weights
    weights *= (DISTANCES >= 0) & ((window or ROWS) > DISTANCES)
    if scoring.softmax:
        sinks = np.zeros(1) if scoring.sinks is None else np.exp(scoring.sinks.astype(float))
        weights /= weights.sum(-1, keepdims=True) + sinks[:, None, None]
    # Terms keep the cache in float32 even when asked for less.
    value, half_cache = attention(scoring, window), bool(scoring.terms)
    for backend in (None, NumpyBackend()) if isa == "generic" else (None,):
        got = run(value, ROWS, backend, half_cache=half_cache)
        np.testing.assert_allclose(got, (weights @ v).swapaxes(0, 1), atol=1e-5)
    # Many threads divide the keys of a few rows among them.
    steps = run(value, ROWS, NativeBackend(16), half_cache=half_cache, ends=[511, 513, 529, ROWS])
    np.testing.assert_array_equal(steps, run(value, ROWS, half_cache=half_cache))


@pytest.mark.parametrize("backend", [None, NumpyBackend()])
def test_what_scoring_refuses(backend):
    for table in (BY_POSITIONS[:, :9, :20], BY_POSITIONS[:, :20, :9]):
        value = attention(scoring(("add", 0, 1), tables=(table,)))
        assert np.isfinite(run(value, 9, backend)).all()
        with pytest.raises(ValueError, match="outside its table"):
            run(value, 10, backend)
    with pytest.raises(ValueError, match="two-way"):
        run(value, 5, backend, two_way=3)
