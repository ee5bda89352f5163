"""One matrix at 4 bits, judged by its products."""

import numpy as np
import pytest

from dunnock.dtypes import to_float32
from dunnock.plan import Floats
from dunnock.plan.weights import rotate, unrotate
from dunnock.quantise import feedback, moments
from support.plans import stored_as


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def correlated(tokens, columns, seed):
    """A few strong directions, as a trained model's inputs have."""
    strong = normal(tokens, 6, seed=seed) @ normal(6, columns, seed=99)
    return strong + 0.3 * normal(tokens, columns, seed=seed + 1)


def narrowed(weights, inputs, kept=()):
    seen = moments.Moments(weights.shape[1], kept)
    seen.add(inputs)
    return feedback.rounded(Floats((weights,)), seen, kept)


def unpacked(matrix):
    """Codes, and each one's step."""
    nibbles, multipliers, scales, _ = matrix.read(0, matrix.shape[0])
    codes = np.stack([nibbles % 16, nibbles // 16], axis=2).reshape(len(nibbles), -1) - 8.0
    return codes, multipliers.repeat(32, axis=1) * scales[:, None].astype(float)


def widened(matrix):
    weights = unrotate(np.multiply(*unpacked(matrix)), matrix.shape[1])
    weights[:, matrix.kept_columns] = to_float32(matrix.read(0, matrix.shape[0]).kept)
    return weights


def error_on(inputs, weights, matrix):
    """As a share of the products' power."""
    inputs = inputs.astype(float)
    return ((inputs @ (widened(matrix) - weights).T) ** 2).sum() / ((inputs @ weights.T) ** 2).sum()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 64), (37, 33), (800, 65), (40, 200)])
def test_with_nothing_known_it_beats_q4_0(rows, columns, dtype):
    stored, weights = stored_as(dtype, normal(rows, columns))
    matrix = narrowed(stored, np.zeros((0, columns), np.float32)).matrix
    groups = rotate(weights).reshape(-1, 32)
    steps = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    plain = np.rint(groups / steps).clip(-8, 7) * steps
    ours = np.multiply(*unpacked(matrix)).reshape(-1, 32)
    assert ((ours - groups) ** 2).sum() < 0.97 * ((plain - groups) ** 2).sum()
    assert np.abs(matrix.read(0, rows).multipliers.astype(int)).max() <= 127


def test_the_codes_are_those_of_gptq_as_published():
    """Frantar et al.'s updates by the inverse Hessian, given the same steps, order and damping."""
    weights, seen = normal(20, 128), moments.Moments(128)
    seen.add(correlated(1000, 128, 1))
    codes, steps = unpacked(feedback.rounded(Floats((weights,)), seen).matrix)
    order = seen.feedback(0).order
    hessian = rotate(rotate(seen._damped(seen.sums[0])).T)[np.ix_(order, order)]
    inverse, rest = np.linalg.inv(hessian), rotate(weights.astype(float))[:, order]
    for column, place in enumerate(order):
        nearest = (rest[:, column] / steps[:, place]).clip(-8, 7)
        assert np.abs(nearest - codes[:, place]).max() < 0.501
        error = rest[:, column] - codes[:, place] * steps[:, place]
        rest -= np.outer(error / inverse[column, column], inverse[column])
        inverse -= np.outer(inverse[column], inverse[column]) / inverse[column, column]


@pytest.mark.parametrize("widest", [4096, 128])
def test_feedback_carries_over_to_unseen_inputs(monkeypatch, widest):
    monkeypatch.setattr(moments, "_WIDEST_SECTION", widest)
    weights, unseen = normal(64, 300), correlated(500, 300, 3)
    blind = narrowed(weights, unseen[:0]).matrix
    taught = narrowed(weights, correlated(2000, 300, 1))
    assert error_on(unseen, weights, taught.matrix) < error_on(unseen, weights, blind) / 3
    assert taught.error / taught.signal == pytest.approx(
        error_on(unseen, weights, taught.matrix), rel=0.5
    )


SINGULAR = {
    "one token": normal(1, 100),
    "one token, often": normal(1, 100).repeat(5000, axis=0),
    "zeros": np.zeros((500, 100), np.float32),
    "dead inputs": normal(500, 100) * (np.arange(100) % 2).astype(np.float32),
    "tiny": normal(500, 100) * np.float32(1e-22),
    "overflowing": normal(500, 100) * np.float32(1e30),
    "not numbers": np.full((500, 100), np.nan, np.float32),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_poor_statistics_do_little_harm_to_other_inputs(name):
    weights = normal(50, 100, seed=1)
    matrix = narrowed(weights, SINGULAR[name]).matrix
    assert error_on(normal(500, 100, seed=2), weights, matrix) < 0.015


def test_a_huge_input_is_not_allowed_to_magnify_its_weights_error():
    sizes = np.where(np.arange(128) == 70, 1e4, 1).astype(np.float32)
    weights = normal(50, 128) / sizes
    matrix = narrowed(weights, normal(2000, 128, seed=1) * sizes).matrix
    blind = narrowed(weights, weights[:0]).matrix
    unseen = normal(500, 128, seed=2) * sizes
    assert error_on(unseen, weights, matrix) < error_on(unseen, weights, blind) / 100


def test_each_row_is_rounded_to_its_own_size():
    sizes = np.array([0, 1e-25, 1e-6, 1, 1e6, 1e25], np.float32)[:, None]
    weights = normal(6, 192) * sizes
    weights[:, 64:128] = 0
    found = widened(narrowed(weights, normal(1000, 192, seed=1)).matrix)
    assert not found[0].any()
    assert (np.abs(found - weights)[1:] / sizes[1:]).max() < 0.5


def test_kept_columns_are_exact_and_spare_the_rest():
    weights = normal(40, 100)
    weights[:, 7] *= 1e6
    found = widened(narrowed(weights, normal(500, 100), (7, 99)).matrix)
    np.testing.assert_array_equal(found[:, [7, 99]], weights[:, [7, 99]])
    assert np.abs(found - weights).max() < 0.5


def test_a_weight_that_is_no_number_spoils_only_its_row():
    weights = normal(3, 64)
    weights[1, 5] = np.nan
    found = widened(narrowed(weights, normal(500, 64)).matrix)
    assert np.isnan(found[1]).all()
    assert np.abs(found - weights)[::2].max() < 0.5
