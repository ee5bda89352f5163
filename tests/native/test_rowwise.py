"""Kernels within a row, against PyTorch in float64 and the NumPy back end."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from dunnock import _native, plan
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan.ops import Take
from support.plans import fed, run

UNARY = {
    "copy": torch.clone,
    "cos": torch.cos,
    "sin": torch.sin,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def test_the_core_has_exactly_the_plans_functions():
    assert {function.name for function in _native.Function} == set(plan.FUNCTIONS)


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions(isa, name):
    sizes = np.concatenate([np.linspace(0, 12, 1501), np.geomspace(1e-30, 1e12, 300), [np.nan]])
    x = np.stack([sizes, -sizes]).astype(np.float32)
    expected = UNARY[name](torch.tensor(x, dtype=torch.float64)).numpy()
    value = plan.apply(name, fed(x))
    for backend in (None, NumpyBackend()):
        np.testing.assert_allclose(run(value, 2, backend), expected, rtol=1e-6, atol=4e-7)


def test_arithmetic_broadcasts_as_numpy_does(isa):
    random = np.random.default_rng(0)
    x, per_head, per_column, per_row = (
        random.normal(size=(3, *shape)).astype(np.float32)
        for shape in [(5, 211), (5, 1), (211,), (1,)]
    )
    gain = random.normal(size=211).astype(np.float32)
    value = (fed(x) * fed(per_head) - fed(per_column)) / fed(per_row) + gain * fed(x) + 2
    expected = (x * per_head - per_column[:, None]) / per_row[:, None] + gain * x + 2
    for backend in (None, NumpyBackend()):
        np.testing.assert_array_equal(run(value, 3, backend), expected)


@pytest.mark.parametrize("shape", [(1,), (6,), (172,), (5, 6), (3, 67)])
def test_norms(isa, shape):
    random = np.random.default_rng(1)
    x = (3 + random.normal(size=(4, *shape))).astype(np.float32)
    gain, bias = random.normal(size=(2, shape[-1])).astype(np.float32)
    wide = [torch.tensor(each, dtype=torch.float64) for each in (x, gain, bias)]
    cases = [
        (
            plan.layer_norm(fed(x), gain, bias, 0.1),
            functional.layer_norm(wide[0], shape[-1:], *wide[1:], 0.1),
        ),
        (plan.rms_norm(fed(x), gain, 0.1), functional.rms_norm(wide[0], shape[-1:], wide[1], 0.1)),
        (plan.rms_norm(fed(x), None, 0.0), functional.rms_norm(wide[0], shape[-1:], None, 0.0)),
    ]
    for value, expected in cases:
        np.testing.assert_allclose(run(value, 4), expected.numpy(), atol=5e-6)


@pytest.mark.parametrize("adjacent", [True, False])
@pytest.mark.parametrize(("size", "pairs"), [(6, 3), (64, 32), (23, 9)])
def test_rope_multiplies_pairs_as_complex_numbers(isa, adjacent, size, pairs):
    random = np.random.default_rng(2)
    x = random.normal(size=(40, 3, size)).astype(np.float32)
    frequencies = random.uniform(size=pairs).astype(np.float32)
    real = np.arange(pairs) * (2 if adjacent else 1)
    imaginary = real + (1 if adjacent else pairs)
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(
        1j * np.arange(40)[:, None, None] * frequencies
    )
    expected = x.copy()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    value = plan.rotary(frequencies, adjacent=adjacent)(fed(x))
    for backend in (None, NumpyBackend()):
        np.testing.assert_allclose(run(value, 40, backend), expected, atol=1e-5)


def test_takes(isa):
    x = np.arange(60, dtype=np.float32).reshape(3, 20)
    picked = plan.Value(Take((7, 7, 0, 19)), (fed(x),), (2, 2))
    for backend in (None, NumpyBackend()):
        np.testing.assert_array_equal(run(picked, 3, backend), x[:, [[7, 7], [0, 19]]])
        np.testing.assert_array_equal(run(fed(x)[3:17][2:9:3], 3, backend), x[:, 3:17][:, 2:9:3])
        np.testing.assert_array_equal(run(fed(x)[5:], 3, backend), x[:, 5:])


@pytest.mark.parametrize("count", [1, 7, 513, 50257])
def test_log_sum_exp(isa, count):
    logits = (5 * np.random.default_rng(3).normal(size=count) - 100).astype(np.float32)
    logits[1::5] = -np.inf
    total = _native.Isa(isa).log_sum_exp
    assert total(logits) == pytest.approx(np.logaddexp.reduce(logits.astype(float)), abs=1e-6)
    for poison in (np.nan, np.inf):
        assert not np.isfinite(total(np.append(logits, np.float32(poison))))
    assert not np.isfinite(total(np.full(count, -np.inf, np.float32)))
