"""The attention kernel, against PyTorch in float64."""

import numpy as np
import pytest
import torch

from dunnock import plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from support.plans import fed, run

SHAPES = [(1, 1, 1, 1), (4, 2, 6, 6), (9, 3, 64, 64), (14, 1, 40, 72), (2, 2, 130, 17)]


def expected_attention(q, k, v, *, window, two_way):
    rows, keys = np.ogrid[: len(q), : len(q)]
    seen = (keys <= rows) | ((keys < two_way) & (rows < two_way))
    seen &= keys > rows - (window or len(q))
    ports = [torch.tensor(each, dtype=torch.float64).transpose(0, 1) for each in (q, k, v)]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        *ports, torch.tensor(seen), scale=0.3, enable_gqa=True
    )
    return mixed.transpose(0, 1).numpy()


@pytest.mark.parametrize(("heads", "groups", "key_size", "value_size"), SHAPES)
@pytest.mark.parametrize(("window", "two_way"), [(None, 0), (1, 0), (37, 0), (None, 45), (20, 45)])
@pytest.mark.parametrize("half_cache", [False, True])
def test_attention(isa, heads, groups, key_size, value_size, window, two_way, half_cache):
    random, rows = np.random.default_rng(0), 99
    q, k, v = (
        random.normal(size=(rows, *shape)).astype(np.float32)
        for shape in [(heads, key_size), (groups, key_size), (groups, value_size)]
    )
    value = plan.attention(fed(q), fed(k), fed(v), channel=0, scale=0.3, window=window)
    cached = [each.astype(np.float16) if half_cache else each for each in (k, v)]
    expected = expected_attention(q, *cached, window=window, two_way=two_way)
    for backend in (None, NumpyBackend()):
        mixed = run(value, rows, backend, two_way=two_way, half_cache=half_cache)
        np.testing.assert_allclose(mixed, expected, atol=1e-5)


def test_the_half_cache_rounds_to_nearest_even_and_saturates(isa):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    between = (halves[:-1] + halves[1:]) / 2
    near = [np.nextafter(between, np.float32(side)) for side in (0, np.inf)]
    v = np.concatenate([halves, between, *near, [65520, 9e4, 1e30, np.inf, 1e-30, np.nan]])
    v = np.stack([v, -v]).astype(np.float32)[:, None]
    ones = fed(np.ones((2, 1, 1)))
    stored = run(plan.attention(ones, ones, fed(v), channel=0, window=1), 2, half_cache=True)
    np.testing.assert_array_equal(stored, v.clip(-65504, 65504).astype(np.float16))


def test_a_nan_reaches_only_the_rows_that_see_it(isa):
    q, k, v = np.random.default_rng(1).normal(size=(3, 40, 1, 8)).astype(np.float32)
    k[20] = v[20] = np.nan
    mixed = run(plan.attention(fed(q), fed(k), fed(v), channel=0, window=5), 40)
    assert np.flatnonzero(np.isnan(mixed).any(axis=(1, 2))).tolist() == [20, 21, 22, 23, 24]


@pytest.mark.parametrize(("window", "two_way"), [(None, 0), (300, 0), (515, 0), (None, 600)])
@pytest.mark.parametrize("half_cache", [False, True])
def test_long_contexts_however_threads_divide_them(isa, window, two_way, half_cache):
    random, rows = np.random.default_rng(2), 1030
    q, k, v = (random.normal(size=(rows, heads, 40)).astype(np.float32) for heads in (6, 2, 2))
    value = plan.attention(fed(q), fed(k), fed(v), channel=0, scale=0.3, window=window)
    cached = [each.astype(np.float16) if half_cache else each for each in (k, v)]
    whole = run(value, rows, NativeBackend(1), two_way=two_way, half_cache=half_cache)
    expected = expected_attention(q, *cached, window=window, two_way=two_way)
    np.testing.assert_allclose(whole, expected, atol=1e-5)

    # Steps of few rows, on either side of the ends of two segments.
    ends = [766, 767, 768, 769, 772, 1020, 1023, 1026, 1027, rows]
    for threads in (3, 16):
        settings = {"two_way": two_way, "half_cache": half_cache, "ends": ends}
        np.testing.assert_array_equal(run(value, rows, NativeBackend(threads), **settings), whole)
