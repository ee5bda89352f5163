"""Products and look-ups, in each format and instruction set, against float64 and exact integers."""

import numpy as np
import pytest

from dunnock import _native, plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan.weights import Int8Rows, rotate, unrotate
from dunnock.quantise.int8 import rounded
from support.needs import runnable
from support.plans import fed, run, stored_as

FLOATS = ["float32", "float16", "bfloat16"]
SHAPES = [(1, 1), (3, 7), (65, 172), (172, 1376), (257, 64), (400, 33)]
ROW_COUNTS = [1, 2, 3, 4, 5, 6, 7, 13, 33]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_float_products_and_lookups(isa, dtype, shape):
    random = np.random.default_rng(0)
    stored, exact = stored_as(dtype, random.normal(size=shape))
    matrix, bias = plan.Floats((stored,)), random.normal(size=shape[0]).astype(np.float32)
    x = random.normal(size=(max(ROW_COUNTS), shape[1])).astype(np.float32)
    backend = NativeBackend(2)
    product = plan.linear(fed(x), matrix, bias)
    whole = run(product, len(x), backend)
    np.testing.assert_allclose(whole, x @ exact.T + bias, atol=1e-5 * shape[1] ** 0.5)
    for rows in ROW_COUNTS:
        np.testing.assert_array_equal(run(product, rows, backend), whole[:rows])
    np.testing.assert_array_equal(run(plan.lookup(matrix, plan.token()), shape[0]), exact)


def test_every_float16_is_widened_exactly(isa):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    widened = run(plan.lookup(plan.Floats((halves,)), plan.token()), 256)
    np.testing.assert_array_equal(widened, halves.astype(np.float32))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_weights_are_rotated_and_rounded_to_nearest(isa, dtype, shape):
    stored, exact = stored_as(dtype, np.random.default_rng(1).standard_t(3, size=shape))
    codes, scales, _ = rounded(plan.Floats((stored,))).read(0, shape[0])
    rotated = rotate(exact.astype(np.float32))
    np.testing.assert_allclose(scales, np.abs(rotated).max(axis=1) / 127, rtol=1e-5)
    assert np.abs(codes - rotated / scales[:, None]).max() < 0.501


def test_the_rotation_is_orthogonal_and_spreads_outliers():
    rotation = rotate(np.eye(128, dtype=np.float32))
    np.testing.assert_array_equal(rotation @ rotation.T, np.eye(128))
    assert np.abs(rotation).max() == 1 / 8
    assert np.abs(rotate(np.ones((1, 64), np.float32))).max() < 4  # a bare Hadamard gives 8


@pytest.mark.parametrize("shape", SHAPES[2:])
@pytest.mark.parametrize("kept", [(), (0, 5, 32)])
def test_int8_equals_dequantising_and_then_multiplying(isa, shape, kept):
    random = np.random.default_rng(2)
    weights = random.normal(size=shape).astype(np.float32)
    weights[1] = 0
    matrix = rounded(plan.Floats((weights,)), kept)
    codes, scales, kept_values = matrix.read(0, shape[0])
    dense = unrotate(codes * scales[:, None], shape[1]).astype(float)
    table = dense.copy()
    table[:, kept] += kept_values
    np.testing.assert_allclose(run(plan.lookup(matrix, plan.token()), shape[0]), table, atol=1e-5)
    assert np.abs(table - weights).max() < 0.05

    limit = _native.Isa(isa).activation_limit(shape[1])
    x = random.normal(size=(max(ROW_COUNTS), shape[1])).astype(np.float32)
    x[2] = 0
    x[:, kept] *= 100
    rest = x.copy()
    rest[:, kept] = 0
    rest = rotate(rest).astype(float)
    unit = np.maximum(np.abs(rest).max(axis=1, keepdims=True), 1e-30) / limit
    expected = (
        np.rint(rest / unit) * unit @ (codes * scales[:, None]).T + x[:, kept] @ kept_values.T
    )
    backend = NativeBackend(2)
    product = plan.linear(fed(x), matrix)
    whole = run(product, len(x), backend)
    # An activation that lies halfway may round either way, which moves a sum by unit x weight.
    assert (np.abs(whole - expected) <= 1e-3 + 8 * unit).all()
    assert np.median(np.abs(whole - expected)) < 2e-4
    for rows in ROW_COUNTS:
        np.testing.assert_array_equal(run(product, rows, backend), whole[:rows])
    np.testing.assert_allclose(
        whole, run(product, len(x), NumpyBackend()), atol=0.05 * shape[1] ** 0.5
    )


@pytest.mark.parametrize("columns", [64, 1408, 16384, 131072])
@pytest.mark.parametrize("rows", [1, 6])
def test_extreme_codes_neither_saturate_nor_overflow(isa, columns, rows):
    random = np.random.default_rng(3)
    signs = random.choice([-1, 1], size=(rows, columns))
    signs[0] = 1
    codes = np.concatenate([signs * 127, signs * -127, np.full((1, columns), -128)]).astype(np.int8)
    contents = Int8Rows(codes, np.ones(len(codes), np.float32), np.empty((len(codes), 0)))
    matrix = plan.Int8(codes.shape, lambda start, stop: contents)
    # Rotated, every activation is +-1, and so rounds to the largest code.
    x = unrotate(signs.astype(np.float32), columns)
    exact = signs.astype(np.int64) @ codes.astype(np.int64).T
    np.testing.assert_allclose(run(plan.linear(fed(x), matrix), rows), exact, rtol=3e-7)


@pytest.mark.parametrize("columns", [64, 512, 1408, 131072])
def test_paired_products_change_no_bit(monkeypatch, columns):
    random = np.random.default_rng(4)
    signs = random.choice([-1, 1], size=(9, columns))
    signs[0] = 1
    ordinary = random.integers(-128, 128, size=(20, columns))
    codes = np.concatenate([signs * 127, np.minimum(signs * -128, 127), ordinary]).astype(np.int8)
    contents = codes, np.ones(len(codes), np.float32), np.empty((len(codes), 0))
    matrix = plan.Int8(codes.shape, lambda *ends: Int8Rows(*(x[slice(*ends)] for x in contents)))
    extreme = unrotate(signs.astype(np.float32), columns)
    x = np.concatenate([extreme, -extreme, random.normal(size=(9, columns))], dtype=np.float32)

    def products(instruction_set):
        monkeypatch.setenv("DUNNOCK_ISA", runnable(instruction_set))
        return np.concatenate([run(plan.linear(fed(x), matrix), rows) for rows in (1, 3, 5, 27)])

    np.testing.assert_array_equal(products("avx2-zen2"), products("avx2"))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_hides_no_nan(isa, poison):
    weights, x = np.ones((2, 100), np.float32), np.ones((2, 100), np.float32)
    weights[1, 70] = x[1, 3] = poison
    product = run(plan.linear(fed(x), rounded(plan.Floats((weights,)))), 2)
    assert np.isfinite(product).tolist() == [[True, False], [False, False]]


def test_rows_of_tiny_and_huge_values_round_soundly(isa):
    x = np.array([[1e-42] * 64, [1e-20] * 64, [1e30] * 64], np.float32)
    product = run(plan.linear(fed(x), rounded(plan.Floats((np.ones((1, 64), np.float32),)))), 3)
    np.testing.assert_allclose(product[:, 0], 64 * x[:, 0], rtol=0.01, atol=1e-38)


@pytest.mark.parametrize("shape", [*SHAPES, (5, 131072)])
def test_ternary_products_are_exact(isa, shape):
    random = np.random.default_rng(4)
    trits = random.integers(-1, 2, size=shape, dtype=np.int8)
    trits[0] = 1
    codes = random.integers(-127, 128, size=(13, shape[1]))
    codes[:, 0], codes[0], codes[1] = 127, 127, -127
    matrix = plan.Ternary(shape, lambda start, stop: trits[start:stop], 0.25)
    product = plan.linear(
        fed(codes * 2 + random.uniform(-0.9, 0.9, codes.shape) * (abs(codes) < 127)), matrix
    )
    for backend in (NativeBackend(2), NumpyBackend()):
        for rows in (1, 2, 3, 13):
            np.testing.assert_allclose(
                run(product, rows, backend), codes[:rows] @ trits.T / 2, rtol=2e-7
            )


def test_ternary_weights_take_two_bits():
    runner = _native.Runner(_native.Isa("generic"), 1)
    assert _native.Matrix(runner, _native.Format.ternary, 640, 1024).nbytes == 640 * (1024 // 4 + 4)
