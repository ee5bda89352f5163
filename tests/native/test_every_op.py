"""Every op in ragged steps, against the NumPy back end and against itself on one thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import PAGE_POSITIONS
from support.every_op import CONTEXT, PLANS, TOKENS

PAGES = CONTEXT // PAGE_POSITIONS
STEPS = [(300, 45, 1), (1, 1, 1), (1, 70, 33), (1,)]  # the tokens of each sequence


def outputs_of(backend, program, whole):
    random, count = np.random.default_rng(0), len(STEPS[0])
    cache = backend.new_cache(whole.layout, count * PAGES, count)
    pages = random.permutation(count * PAGES).reshape(count, -1).tolist()
    starts, outputs = [0] * count, []
    for step in STEPS:
        spans = []
        for n, size in enumerate(step):
            ids = random.integers(TOKENS, size=size).tolist()
            spans.append((ids, starts[n], pages[n], size - size // 3, 0, n))
            starts[n] += size
        outputs += [np.array(each) for each in backend.run(program, cache, spans).values()]
    return np.concatenate(outputs, axis=None)


def run_on(backend, whole):
    return outputs_of(backend, backend.compile(whole), whole)


@pytest.mark.parametrize("name", PLANS)
def test_it_agrees_with_numpy(isa, name):
    tolerance = 0.05 if name == "rounded_products" else 1e-4  # NumPy does not round the inputs
    found, expected = (run_on(each, PLANS[name]) for each in (NativeBackend(2), NumpyBackend()))
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False)


@pytest.mark.parametrize("name", PLANS)
def test_callers_that_share_a_runner_and_its_threads_get_the_same_bits(name):
    whole, backend = PLANS[name], NativeBackend(4)
    program, expected = backend.compile(whole), run_on(NativeBackend(1), whole)
    with ThreadPoolExecutor(3) as callers:
        for found in callers.map(lambda _: outputs_of(backend, program, whole), range(6)):
            assert found.tobytes() == expected.tobytes()
