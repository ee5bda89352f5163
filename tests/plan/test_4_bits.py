"""Four bits for plans of any shape."""

import dataclasses
from concurrent.futures import Future, wait

import numpy as np
import pytest

from dunnock import plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.loading.narrowing import _at_8_bits
from dunnock.plan import ops, passes
from dunnock.quantise import feedback, int4
from dunnock.quantise.probing import probe
from support.plans import fed, run, scan
from support.stored import spelled_out, ternary

TOKENS = 256


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def matrix(rows=64, columns=64, seed=0):
    return plan.Floats((normal(rows, columns, seed=seed) / np.float32(columns**0.5),))


def outputs(whole, backend=None):
    backend, pages = backend or NativeBackend(1), list(range(TOKENS // 32))
    span = (list(range(TOKENS)), 0, pages, TOKENS, 0, 0)
    return backend.run(backend.compile(whole), backend.new_cache(whole.layout, 8, 1), [span])


def at_4_bits(value, threads=1, observe=lambda whole: [outputs(whole)]):
    stored = passes.optimise(plan.Plan({"logits": value}))
    narrow = int4.narrowed(stored, _at_8_bits(stored, NativeBackend(1), 32), observe, threads)
    return dataclasses.replace(narrow, outputs={"out": narrow.outputs["logits"]})


def formats(whole):
    matrices = {each for value in whole.nested_values for each in ops.matrices_of(value.op)}
    return " ".join(sorted(type(each).__name__ for each in matrices))


def relative_error(narrow, value, backend=None):
    found, expected = run(narrow, TOKENS, backend), run(value, TOKENS, backend)
    return ((found - expected) ** 2).sum() / (expected**2).sum()


def routed(x, choices, matrices):
    return plan.Value(ops.Experts(tuple(matrices)), (x, choices), (2, matrices[0].shape[0]))


X = fed(normal(TOKENS, 64, seed=9))
LARGE, SMALL = matrix(8192), matrix(TOKENS)
# Expert 2 is chosen once, and expert 3 never.
CHOICES = plan.apply("to_int", fed([[2, 0]] + [[0, 1], [1, 0], [1, 0]] * 85))
UPS, DOWNS = ([matrix(seed=first + n) for n in range(4)] for first in (0, 4))
OUTLYING = matrix()
OUTLYING.parts[0][3, 40] = 1e4
CASES = {
    "fused linears": (plan.linear(X, matrix()) * plan.linear(X, matrix(seed=1)), "Floats Int4"),
    "a matrix used twice": (plan.linear(plan.linear(X, UPS[0]), UPS[0]), "Floats Int4"),
    "a small matrix": (plan.linear(X, matrix(48)), "Floats Int8"),
    "ternary": (plan.linear(X, ternary(128, 64)), "Floats Ternary"),
    "zeros": (X + plan.linear(X, plan.Floats((np.zeros((64, 64), "f"),))), "Floats Int4"),
    "a huge weight": (plan.linear(X, OUTLYING)[4:], "Floats Int4"),
    "too wide": (plan.linear(fed(normal(TOKENS, 16385)), matrix(32, 16385)), "Floats Int8"),
    "a small tied head": (plan.head(plan.lookup(SMALL, plan.token()), SMALL), "Int8"),
    "a large tied head": (plan.head(plan.lookup(LARGE, plan.token()), LARGE), "Floats Int4"),
    "a large untied head": (
        plan.head(plan.lookup(matrix(8192, seed=1), plan.token()), LARGE),
        "Floats Int4 Int8",
    ),
    "a linear in a scan": (
        scan(lambda s, x: (plan.linear(s + x, matrix()) / 2,) * 2, 64, X),
        "Floats Int4",
    ),
    "a head in a scan": (
        scan(lambda s, x: (plan.head(s + x, LARGE), x), 64, plan.lookup(LARGE, plan.token())),
        "Floats Int8",
    ),
    "experts": (
        routed(routed(X, CHOICES, UPS), CHOICES, DOWNS).reshape(-1),
        "Floats Floats" + " Int4" * 8,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_any_plan_is_narrowed(name):
    value, expected = CASES[name]
    narrow = at_4_bits(value)
    assert formats(narrow) == expected
    for backend in (NativeBackend(1), NumpyBackend()):
        assert relative_error(narrow, value, backend) < 0.016


def test_a_large_head_keeps_its_huge_inputs_and_its_stored_weights():
    sizes = np.where(np.arange(64) % 4 == 1, 100, 1).astype(np.float32)
    head = at_4_bits(plan.head(plan.lookup(LARGE, plan.token()) * sizes, LARGE)).outputs["out"].op
    assert head.exact is LARGE
    assert head.matrix.kept_columns == tuple(range(1, 64, 4))


def test_a_matrix_whose_outputs_are_small_differences_stays_at_8_bits():
    """Its large weights cancel on these inputs, but their errors would not."""
    half, weights = normal(TOKENS, 64), normal(64, 64)
    x = fed(np.hstack([half, half]))
    cancelling = plan.Floats((np.hstack([weights * 10, normal(64, 64, seed=1) - weights * 10]),))
    assert formats(at_4_bits(plan.linear(x, cancelling))) == "Floats Int8"
    assert formats(at_4_bits(plan.linear(x, matrix(64, 128)))) == "Floats Int4"


def test_each_expert_learns_from_its_own_tokens(monkeypatch):
    seen = {}

    def recording(source, moments, *rest):
        seen[source] = moments
        return rounded(source, moments, *rest)

    rounded = int4.rounded
    monkeypatch.setattr(int4, "rounded", recording)
    inputs = normal(TOKENS, 2, 64)
    at_4_bits((routed(fed(inputs), CHOICES, DOWNS) + routed(X, CHOICES, UPS)).reshape(-1))
    choices = run(plan.apply("to_float", CHOICES), TOKENS)
    for number, source in enumerate(DOWNS):
        own = inputs[choices == number]
        np.testing.assert_allclose(seen[source].sums[0], own.T @ own, atol=1e-3)
    assert [seen[source].tokens for source in UPS] == [256, 255, 1 + 8, 8]  # a few are borrowed


def test_an_interrupt_does_not_wait_for_the_rest_of_a_large_matrix(monkeypatch):
    """Ctrl-C comes during the first of the head's 11 chunks."""
    events, chunks = [], []
    rounded, round_rows, result = int4.rounded, feedback._round_rows, Future.result

    def recording(source, moments, kept, abandoned):
        events.append(abandoned)
        return rounded(source, moments, kept, abandoned)

    def held_up(*arguments):
        chunks.append(arguments)
        events[0].wait(5)
        return round_rows(*arguments)

    def interrupted(future, *_):
        while not wait([future], 0.001).done:
            if chunks:
                raise KeyboardInterrupt
        return result(future)

    monkeypatch.setattr(int4, "rounded", recording)
    monkeypatch.setattr(feedback, "_round_rows", held_up)
    monkeypatch.setattr(Future, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        at_4_bits(plan.head(plan.lookup(LARGE, plan.token()), LARGE))
    assert len(chunks) == 1


def test_neither_threads_nor_passes_change_the_result(monkeypatch):
    x = X
    for layer in range(3):
        x = x + plan.linear(x + plan.shift(x, channel=2 - layer), matrix(seed=layer))
    expected, probes = spelled_out(at_4_bits(x)), []
    monkeypatch.setattr(int4, "_PASS_BYTES", 4 * 64 * (64 + int4.STEP_TOKENS))
    in_passes = at_4_bits(x, 3, lambda whole: probes.append(whole) or [outputs(whole)])
    assert spelled_out(in_passes) == expected
    assert [len(each.layout.channels) for each in probes] == [1, 2, 3]  # none runs further


@pytest.mark.parametrize("backend", [NativeBackend(1), NumpyBackend()], ids=["native", "numpy"])
def test_a_probe_reaches_into_scans(backend):
    first = scan(lambda s, x: ((s + x).reshape(8, 8), s + x), 64, X, state=1)
    second = scan(lambda s, x: (plan.linear(s * 2, matrix()), x), 64, first.reshape(64), state=0)
    inner = second.op.body.outputs["result"].operands[0]
    wanted = {"sums": first.op.body.outputs["result"], "doubled": inner, "choices": CHOICES}
    whole = plan.Plan({"out": routed(second, CHOICES, UPS)})
    found = outputs(probe(whole, wanted), backend)
    sums = normal(TOKENS, 64, seed=9).cumsum(axis=0)
    np.testing.assert_array_equal(found["sums"], sums)
    np.testing.assert_array_equal(np.asarray(found["doubled"])[1:], 2 * sums[:-1])
    assert np.asarray(found["choices"])[:2].tolist() == [[2, 0], [0, 1]]
