"""bfloat16 held in 12 bits gives the very bits that it gives when held in 16."""

import numpy as np
import pytest

from dunnock import _native, plan
from dunnock.backends.native import NativeBackend, packing
from dunnock.dtypes import BFLOAT16
from dunnock.isa import chosen_isa
from dunnock.plan import ops
from support.plans import fed, run, stored_as


def with_some(share, *values):
    def spoil(weights, random):
        chosen = random.random(weights.shape) < share
        weights[chosen] = random.choice(values, chosen.sum())

    return spoil


def tiny_run(weights, _):
    """Several exceptions in one quad, and at either end of a panel."""
    weights[0, :5] = weights[-1, -5:] = [1e-9, -0.0, 1e-39, -3e-20, 0]


def zero_rows(weights, _):
    weights[len(weights) // 2 :][:9] = 0


def scaled(factor):
    return lambda weights, _: np.multiply(weights, factor, out=weights)


KINDS = {
    "usual": lambda *_: None,
    "a run of tiny ones": tiny_run,
    "as many tiny ones as fit, or just more": with_some(1 / 256, 0.0, -0.0, 1e-7, -1e-39),
    "pruned": with_some(0.5, 0.0),
    "zero rows": zero_rows,
    "outliers": with_some(1e-3, 40, -3e4),
    "not finite": with_some(1e-4, np.inf, -np.inf, np.nan),
    "nearly subnormal": scaled(1e-37),
    "nearly infinite": scaled(5e37),
}


@pytest.fixture
def compact(monkeypatch):
    """Calls a function while every bfloat16 matrix is compacted, whatever its size or content."""

    def call(function):
        with monkeypatch.context() as patch:
            patch.setattr(packing, "_COMPACTING_SETS", ("",))
            patch.setattr(packing, "_LEAST_WEIGHTS_TO_COMPACT", 0)
            patch.setattr(packing, "_shrinks", lambda matrix: matrix.dtype == BFLOAT16)
            return function()

    return call


def bytes_held(matrix):
    backend = NativeBackend(1)
    backend.compile(plan.Plan({"out": plan.linear(fed(np.ones((1, matrix.shape[1]))), matrix)}))
    return backend._packed.panels[matrix].nbytes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 8), (45, 132), (90, 72), (300, 576)])
def test_products_and_lookups(isa, compact, kind, shape):
    random = np.random.default_rng(0)
    weights = random.normal(size=shape)
    KINDS[kind](weights, random)
    stored, exact = stored_as("bfloat16", weights)
    matrix, x = plan.Floats((stored,)), random.normal(size=(13, shape[1])) / 64
    product = plan.linear(fed(x), matrix)
    expected = run(product, len(x))
    for rows in (1, 2, 3, 4, 6, 7, 12, 13):
        np.testing.assert_array_equal(compact(lambda n=rows: run(product, n)), expected[:rows])

    # A table shares the panels of a product.
    tied = plan.lookup(matrix, plan.token())
    both = plan.Plan({"out": tied, "product": plan.linear(tied, matrix)})
    looked_up = compact(lambda: run(both, shape[0]))
    np.testing.assert_array_equal(looked_up.view(np.uint32), exact.astype("f").view(np.uint32))


def test_experts(isa, compact):
    random = np.random.default_rng(1)
    matrices = [
        plan.Floats((stored_as("bfloat16", w)[0],)) for w in random.normal(size=(3, 70, 64))
    ]
    x, choices = fed(random.normal(size=(40, 64))), fed(random.integers(3, size=(40, 2)))
    value = plan.Value(ops.Experts(tuple(matrices)), (x, plan.apply("to_int", choices)), (2, 70))
    for rows in (1, 40):
        np.testing.assert_array_equal(compact(lambda n=rows: run(value, n)), run(value, rows))


def test_which_matrices_are_compacted(monkeypatch):
    monkeypatch.setattr(packing, "_COMPACTING_SETS", ("",))
    weights = np.random.default_rng(2).normal(size=(64, 1024))

    def share_of_plain(weights, dtype="bfloat16"):
        return bytes_held(plan.Floats((stored_as(dtype, weights)[0],))) / (2 * weights.size)

    assert share_of_plain(weights) == 1
    monkeypatch.setattr(packing, "_LEAST_WEIGHTS_TO_COMPACT", weights.size)
    assert 0.75 < share_of_plain(weights) < 0.77
    assert share_of_plain(weights, "float16") == 1
    assert share_of_plain(weights * (weights > 0)) == 1
    assert share_of_plain(np.tile(weights, 2)[:, :1025]) == 1


@pytest.mark.parametrize(("name", "columns"), [("float16", 64), ("int8", 64), ("bfloat16", 66)])
def test_what_cannot_be_compact(name, columns):
    runner = _native.Runner(chosen_isa(), 1)
    with pytest.raises(ValueError, match="compact"):
        _native.Matrix(runner, _native.Format[name], 8, columns, compact=True)
