"""A rough head that rescores its best tokens from the stored weights, against brute force."""

import numpy as np
import pytest

from dunnock import _native, plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import ops, passes, printing
from dunnock.plan.weights import hollow, rotate, unrotate
from support.narrow import four_bits
from support.plans import fed, run, scan, stored_as


@pytest.fixture(params=["numpy", *_native.instruction_sets()])
def backend(request, monkeypatch):
    if request.param == "numpy":
        return NumpyBackend()
    monkeypatch.setenv("DUNNOCK_ISA", request.param)
    return NativeBackend(2)


def head(x, rough, bias=None, exact=None):
    return plan.Value(ops.Head(rough, bias, exact), (x,), rough.shape[:1])


def mask_of(flags):
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view("<i4")


def best(logits, allowed=None):
    ids = range(len(logits)) if allowed is None else np.flatnonzero(allowed)
    return sorted(ids, key=lambda token: (-logits[token], token))[:256]


def run_masked(value, spans, masks, backend):
    whole = plan.Plan({"out": value})
    cache = backend.new_cache(whole.layout, 0, 0)
    return np.asarray(backend.run(backend.compile(whole), cache, spans, masks)["out"])


@pytest.mark.parametrize("kept", [(), (3, 70)])
def test_the_oracle_multiplies_four_bits(kept):
    random = np.random.default_rng(0)
    matrix, held = four_bits(random.normal(size=(40, 128)), kept)
    x = random.normal(size=(5, 128)).astype("f")
    rest = x.copy()
    rest[:, kept] = 0
    unit = np.abs(rotate(rest)).max(1, keepdims=True) / 127
    rounded = unrotate(np.rint(rotate(rest) / unit) * unit, 128)
    (nibbles, multipliers, scales, _), expected = matrix.read(0, 40), np.zeros((5, 40))
    for row, column in np.ndindex(40, 128):
        code = (int(nibbles[row, column // 2]) >> column % 2 * 4 & 15) - 8
        weight = code * int(multipliers[row, column // 32]) * float(scales[row])
        expected[:, row] += weight * rotate(rounded)[:, column]
    expected += x[:, kept] @ held[:, kept].T
    got = run(plan.linear(fed(x), matrix), 5, NumpyBackend())
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("tokens", "width"), [(1, 64), (255, 7), (257, 100), (13001, 72)])
def test_the_best_are_exact_and_the_rest_stay_rough(backend, dtype, tokens, width):
    random = np.random.default_rng(tokens)
    stored, weights = stored_as(dtype, random.normal(size=(tokens, width)))
    rough, _ = four_bits(weights, (2, 5))
    x, bias = random.normal(size=(5, width)).astype("f"), random.normal(size=tokens).astype("f")
    first = run(head(fed(x), rough, bias), 5, backend)
    got = run(head(fed(x), rough, bias, plan.Floats((stored,))), 5, backend)
    for row, ids in enumerate(map(best, first)):
        np.testing.assert_allclose(got[row, ids], weights[ids] @ x[row] + bias[ids], atol=3e-5)
        np.testing.assert_array_equal(np.delete(got[row], ids), np.delete(first[row], ids))


def test_a_mask_adds_the_best_of_what_it_allows_even_under_a_cap(backend):
    random = np.random.default_rng(1)
    weights = random.normal(size=(5000, 64)).astype("f")
    rough, x = four_bits(weights)[0], random.normal(size=(8, 64)).astype("f")
    spans = [([0, 1, 2], 0, [], 2, 0, 0), ([3], 0, [], 0, 0, 0), ([4, 5, 6, 7], 0, [], 4, 0, 0)]
    # Masks may be shorter than the head, whose last rows are padding, or longer.
    shares = [(0.3, 4000), None, (0.002, 5000), (0, 5000), (1, 6000), (0.99, 4990)]
    flags = [share and random.random(share[1]) < share[0] for share in shares]
    masks = [None if each is None else mask_of(each) for each in flags]
    expected = run_masked(head(fed(x), rough), spans, (), backend).copy()
    for logits, inputs, allowed in zip(expected, x[[1, 2, 4, 5, 6, 7]], flags, strict=True):
        ids = best(logits) + ([] if allowed is None else best(logits, allowed[:5000]))
        logits[ids] = weights[ids] @ inputs
    capped = plan.apply("tanh", head(fed(x), rough, None, plan.Floats((weights,))) / 30) * 30
    got = run_masked(capped, spans, masks, backend)
    np.testing.assert_allclose(got, np.tanh(expected / 30) * 30, atol=3e-5)
    with pytest.raises(ValueError, match="each wanted row needs a mask"):
        run_masked(capped, spans, masks[1:], backend)


def test_ties_go_to_the_lower_id(backend):
    random = np.random.default_rng(2)
    weights, x = random.normal(size=(20000, 64)).astype("f"), random.normal(size=(1, 64))
    bias = random.choice(3, 20000, p=[0.5, 0.495, 0.005]).astype("f")
    flat, _ = four_bits(np.zeros_like(weights))
    allowed = random.random(20000) < 0.1
    value = head(fed(x), flat, bias, plan.Floats((weights,)))
    (got,) = run_masked(value, [([0], 0, [], 1, 0, 0)], [mask_of(allowed)], backend)
    assert set(np.flatnonzero(got != bias)) == {*best(bias), *best(bias, allowed)}


def test_a_nan_is_not_hidden(backend):
    weights, bias = np.ones((20000, 64), "f"), np.zeros(20000, "f")
    bias[[0, 777, 19999]] = np.nan
    value = head(fed(np.ones((2, 64))), four_bits(0 * weights)[0], bias, plan.Floats((weights,)))
    got = run(value, 2, backend)
    np.testing.assert_array_equal(got, [bias + 64 * (np.arange(20000) <= 256)] * 2)


def test_within_a_scan_and_before_a_cache(backend):
    random = np.random.default_rng(3)
    weights, x = random.normal(size=(200, 64)).astype("f"), random.normal(size=(6, 64)).astype("f")
    parts = four_bits(weights)[0], None, plan.Floats((weights,))
    scanned = scan(lambda state, new: (head(state, *parts), new), 64, fed(x))
    expected = np.vstack([np.zeros((1, 200)), x[:-1] @ weights.T])
    for value in (scanned, plan.shift(head(fed(x), *parts), channel=0)):
        np.testing.assert_allclose(run(value, 6, backend), expected, atol=3e-5)


def test_a_tied_table_is_read_once_and_outlives_its_source():
    weights, read = np.random.default_rng(4).normal(size=(200, 64)).astype("f"), []

    class Counted:
        shape, dtype = weights.shape, weights.dtype

        def __getitem__(self, rows):
            read.append(len(weights[rows]))
            return weights[rows]

    table, backend = plan.Floats((Counted(),)), NativeBackend(2)
    x = plan.lookup(table, plan.token())
    backend.compile(plan.Plan({"out": x}))
    backend.compile(whole := plan.Plan({"out": head(x, four_bits(weights)[0], None, table)}))
    got = run(backend.detached(whole), 9, backend)
    np.testing.assert_allclose(got, weights[:9] @ weights.T, atol=3e-5)
    assert sum(read) == 200


def test_passes_and_printing_carry_the_exact_weights():
    table = plan.Floats((np.ones((300, 64), "f"),))
    rough, _ = four_bits(table.parts[0])
    whole = plan.Plan({"out": head(plan.lookup(table, plan.token()), rough, None, table)})
    hollows = {table: hollow(table), rough: hollow(rough)}
    kept = passes.with_matrices(passes.optimise(whole), hollows)
    assert ops.matrices_of(kept.outputs["out"].op) == (hollows[rough], hollows[table])
    assert "matrix=int4[300, 64], exact=float32[300, 64]" in printing.describe(kept)
    assert kept.rescores
    assert not plan.Plan({"out": head(fed(np.ones((1, 64))), rough)}).rescores
