"""Products and look-ups, in each format and instruction set, against float64 and exact integers."""

import dataclasses

import numpy as np
import pytest

from dunnock import _native, plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan.weights import Int4Rows, Int8Rows, in_whole_blocks, rotate, unrotate
from dunnock.quantise.int8 import rounded
from support.plans import fed, run, stored_as

FLOATS = ["float32", "float16", "bfloat16"]
SHAPES = [(1, 1), (3, 7), (65, 172), (172, 1376), (257, 64), (400, 33)]
ROW_COUNTS = [1, 2, 3, 4, 5, 6, 7, 13, 33]


def longest_half(rows):
    """Of each row: the greatest length of the 8 values that meet in one 16-bit sum."""
    halves = np.square(rows, dtype=float).reshape(len(rows), -1, 4, 2, 2).sum(axis=(2, 4))
    return np.sqrt(halves.max(axis=(1, 2)))


def int8_of(codes):
    contents = codes.astype(np.int8), np.ones(len(codes), np.float32), np.empty((len(codes), 0))
    return plan.Int8(codes.shape, lambda *ends: Int8Rows(*(x[slice(*ends)] for x in contents)))


def int4_of(codes, multipliers, scales, columns, kept=None, kept_columns=()):
    nibbles = (codes[:, ::2] + 8 | codes[:, 1::2] + 8 << 4).astype(np.uint8)
    kept = np.empty((len(codes), 0)) if kept is None else kept
    contents = nibbles, multipliers.astype(np.int8), np.float32(scales), kept
    return plan.Int4(
        (len(codes), columns),
        lambda *ends: Int4Rows(*(x[slice(*ends)] for x in contents)),
        kept_columns,
    )


def as_rounded(x, count=None):
    """The first rotated activations, as an 8-bit product rounds them, seen through an identity."""
    columns = x.shape[1]
    identity = np.eye(count or in_whole_blocks(columns), in_whole_blocks(columns), dtype=np.int8)
    matrix = dataclasses.replace(int8_of(identity), shape=(len(identity), columns))
    return run(plan.linear(fed(x), matrix), len(x)).astype(float)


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
    finest = np.maximum(np.abs(rotated).max(axis=1) / 127, longest_half(rotated) / 227.5)
    np.testing.assert_allclose(scales, finest, rtol=1e-5)
    assert longest_half(codes).max() <= 229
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

    x = random.normal(size=(max(ROW_COUNTS), shape[1])).astype(np.float32)
    x[2] = 0
    x[:, kept] *= 100
    rest = x.copy()
    rest[:, kept] = 0
    expected = as_rounded(rest) @ (codes * scales[:, None]).T + x[:, kept] @ kept_values.T
    backend = NativeBackend(2)
    product = plan.linear(fed(x), matrix)
    whole = run(product, len(x), backend)
    np.testing.assert_allclose(whole, expected, atol=2e-4)
    for rows in ROW_COUNTS:
        np.testing.assert_array_equal(run(product, rows, backend), whole[:rows])
    unrounded = rest @ dense.T + x[:, kept] @ kept_values.T
    for result in (whole, run(product, len(x), NumpyBackend())):
        np.testing.assert_allclose(result, unrounded, atol=0.05 * shape[1] ** 0.5)


@pytest.mark.parametrize("columns", [7, 64, 172, 1376])
def test_activations_round_to_the_nearest_of_the_finest_safe_steps(isa, columns):
    x = np.random.default_rng(5).standard_t(3, size=(40, columns)).astype(np.float32)
    rotated = rotate(x)
    largest = np.abs(rotated).max(axis=1)[:, None]
    if isa.startswith(("generic", "avx2")):
        halves = rotated.reshape(len(x), -1, 4, 2, 2)  # [rows, groups, lanes, halves, pair]
        lengths = np.sqrt(np.square(halves).sum(axis=(2, 4), keepdims=True))
        pairs = np.maximum(np.abs(halves), np.abs(halves.sum(axis=4, keepdims=True)))
        pairs = pairs.max(axis=(2, 4), keepdims=True)
        steps = np.broadcast_to(np.maximum(lengths / 141.5, pairs / 127), halves.shape)
        steps = steps.reshape(rotated.shape) + largest / 15_000  # as whole multiples
    else:
        steps = largest / 127
    assert (np.abs(as_rounded(x) - rotated) <= 0.501 * steps).all()


def hostile_blocks(random):
    """Blocks of 64 values whose products with their own codes are as large as can be."""
    blocks = [np.ones(64), random.choice([-1, 1], 64), *random.normal(size=(8, 64))]
    for filled in (1, 2, 3, 4, 6):  # of the 8 values in each half of a group
        half = np.arange(8).reshape(4, 1, 2) < filled
        blocks.append(np.tile(np.broadcast_to(half, (4, 2, 2)).ravel(), 4))
    return np.concatenate([blocks, np.negative(blocks)])


@pytest.mark.parametrize("columns", [64, 1408, 16384, 131072])
@pytest.mark.parametrize("rows", [1, 30])
def test_extreme_codes_neither_saturate_nor_overflow(isa, columns, rows):
    blocks = hostile_blocks(np.random.default_rng(3))
    room = np.minimum(127.9 / np.abs(blocks).max(axis=1), 229 / longest_half(blocks))
    codes = np.trunc(blocks * room[:, None])
    codes[codes == -127] = -128 if rows == 1 else -127
    codes = codes[longest_half(codes) <= 229]
    x = unrotate(np.tile(blocks, columns // 64).astype(np.float32), columns)[:rows]
    product = run(plan.linear(fed(x), int8_of(np.tile(codes, columns // 64))), rows)
    exact = as_rounded(x, 64) @ codes.T * (columns // 64)
    np.testing.assert_allclose(product, exact, rtol=1e-6, atol=1e-4 * columns)


@pytest.mark.parametrize("columns", [64, 131072])
def test_codes_too_long_for_narrow_sums_still_multiply_soundly(isa, columns):
    signs = np.random.default_rng(3).choice([-1, 1], size=(6, columns))
    signs[0] = 1
    codes = np.concatenate([signs * 127, signs * -127, np.full((1, columns), -128)])
    x = unrotate(signs.astype(np.float32), columns)
    product = run(plan.linear(fed(x), int8_of(codes)), len(x))
    np.testing.assert_allclose(product, signs @ codes.T, rtol=0.025, atol=1e-3)


@pytest.mark.parametrize("shape", [*SHAPES, (5, 16384)])
@pytest.mark.parametrize("extreme", [False, True])
def test_int4_products_are_exact(isa, shape, extreme):
    random = np.random.default_rng(6)
    rows, columns, width = *shape, in_whole_blocks(shape[1])
    codes = random.integers(-8, 8, size=(rows, width))
    multipliers = random.integers(-127, 128, size=(rows, width // 32))
    scales = 2.0 ** random.integers(-3, 3, size=rows)
    inputs = random.integers(-127, 128, size=(max(ROW_COUNTS), width))
    inputs[:, 0] = 127
    if extreme:
        codes[::2], codes[1::2], multipliers[::3], multipliers[1::3] = -8, 7, 127, -127
        inputs[::2], inputs[1::2] = 127, -127
    x = unrotate(inputs.astype(np.float32), width)
    exact = inputs @ (codes * multipliers.repeat(32, axis=1)).T * scales
    product = plan.linear(fed(x), int4_of(codes, multipliers, scales, width))
    for count in ROW_COUNTS:
        np.testing.assert_array_equal(run(product, count), exact[:count].astype(np.float32))

    kept = random.normal(size=(rows, 1)).astype(np.float32)
    x = random.normal(size=(3, columns)).astype(np.float32)
    matrix = int4_of(codes, multipliers, scales / 1024, columns, kept, (0,))
    rest = rotate(x * (np.arange(columns) > 0).astype(np.float32)).astype(float)
    weights = codes * multipliers.repeat(32, axis=1) * scales[:, None] / 1024
    step = np.abs(rest).max(axis=1, keepdims=True) / 127
    errors = run(plan.linear(fed(x), matrix), 3) - (rest @ weights.T + x[:, :1] @ kept.T)
    assert (np.abs(errors) <= 1e-5 + 2 * step * np.linalg.norm(weights, axis=1)).all()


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


def test_narrow_weights_take_few_bits():
    runner = _native.Runner(_native.Isa("generic"), 1)
    assert _native.Matrix(runner, _native.Format.ternary, 640, 1024).nbytes == 640 * (1024 // 4 + 4)
    assert _native.Matrix(runner, _native.Format.int4, 640, 1024).nbytes == 640 * (512 + 32 + 4)
