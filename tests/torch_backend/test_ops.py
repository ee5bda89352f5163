"""Every op, in ragged steps that are padded, recorded and replayed, against the NumPy back end."""

import dataclasses
import typing

import numpy as np
import pytest
import torch

from dunnock import DunnockError, plan
from dunnock.backends.numpy import NumpyBackend
from dunnock.backends.protocol import Noise
from dunnock.backends.torch import TorchBackend, batching, open_device, storage
from dunnock.plan import Value, ops
from support.devices import Recording
from support.every_op import CONTEXT, PLANS, SITES, TOKENS, embedded, floats
from support.narrow import four_bits
from support.plans import fed, run

PAGES = CONTEXT // plan.PAGE_POSITIONS
# For each step, the tokens of each sequence and how many of them are wanted.
STEPS = [
    [(1, 1), (70, 2), (31, 0), (120, 1), (2, 2)],
    [(1, 1), (1, 0), (1, 1), (1, 1), (1, 1)],
    [(1, 0), (1, 1), (1, 1), (1, 1), (1, 1)],
    [(5, 5), None, (40, 40), (9, 9), (1, 1)],
    [None, None, None, (1, 1), None],
    [None, None, (1, 1), (3, 0), None],
    [None, (2, 0), None, None, None],
    [None, (1, 1), None, None, None],
]


@pytest.fixture
def new_backend(device):
    def new(dtype="float32"):
        if device == "cpu":
            return TorchBackend(Recording(getattr(torch, dtype)))
        return TorchBackend(open_device(device, dtype))

    return new


@pytest.fixture(autouse=True)
def a_cache_that_grows(monkeypatch):
    monkeypatch.setattr(storage, "_FIRST_BYTES", 1)


def outputs_of(backend, whole, steps=STEPS, two_way=0):
    random, count = np.random.default_rng(1), len(steps[0])
    program, cache = backend.compile(whole), backend.new_cache(whole.layout, count * PAGES, count)
    pages = random.permutation(count * PAGES).reshape(count, -1).tolist()
    lengths, results = [0] * count, {name: [] for name in whole.outputs}
    for step in steps:
        spans, noises, masks = [], [], []
        for number, (size, wanted) in [(n, each) for n, each in enumerate(step) if each]:
            start, lengths[number] = lengths[number], lengths[number] + size
            own = pages[number][: -(-lengths[number] // 32) * bool(whole.layout.channels)]
            ids = random.integers(TOKENS, size=size).tolist()
            spans.append((ids, start, own, wanted, two_way * (number == 1), count - 1 - number))
            doses = random.uniform(0, 3, SITES).tolist()
            noises.append(Noise(2**64 - 1 - number, doses) if number != 4 else None)
            words = random.integers(-(2**31), 2**31, (wanted, 18 + 2 * number), np.int32)
            masks += [None] * wanted if number == 4 else list(words)
        outputs = backend.run_noised(program, cache, spans, noises, masks * whole.rescores)
        for name, rows in results.items():
            rows.append(np.array(outputs[name]))
    return {name: np.concatenate(rows) for name, rows in results.items()}


def assert_agrees(backend, whole, tolerance=1e-4, **arguments):
    found = outputs_of(backend, whole, **arguments)
    for name, expected in outputs_of(NumpyBackend(), whole, **arguments).items():
        assert found[name].dtype == np.float32
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found[name], expected, tolerance, tolerance, err_msg=name)


def test_the_plans_hold_every_op_function_and_format():
    found = [value.op for whole in PLANS.values() for value in whole.nested_values]
    assert {type(op) for op in found} == {*typing.get_args(ops.Op), ops.Head} - {
        ops.Given
    }  # in heads
    formats = {type(matrix) for op in found for matrix in ops.matrices_of(op)}
    assert formats == set(typing.get_args(plan.Matrix))
    used = {step.function for op in found if isinstance(op, ops.Map) for step in op.program}
    assert used == set(plan.FUNCTIONS)


@pytest.mark.parametrize("name", PLANS)
def test_every_op(new_backend, name):
    assert_agrees(new_backend(), PLANS[name], 0.05 if name == "rounded_products" else 1e-4)


@pytest.mark.parametrize("name", ["attentions", "scored_attentions", "shifts", "scans"])
def test_steps_that_are_too_large_to_run_whole(new_backend, monkeypatch, name):
    monkeypatch.setattr(batching, "_WORKING_BYTES", 40_000)
    monkeypatch.setattr(batching, "_LONGEST_PIECE", 17)
    monkeypatch.setattr(batching, "MOST_REPLAYED", 4)
    assert_agrees(new_backend(), PLANS[name])


def test_huge_inputs_meet_only_the_kept_weights(new_backend):
    random = np.random.default_rng(0)
    matrix, held = four_bits(random.normal(size=(40, 70)), (3, 66))
    x = random.normal(size=(5, 70)).astype("f")
    x[:, [3, 66]] *= 300
    found = run(plan.linear(fed(x), matrix), 5, new_backend())
    np.testing.assert_allclose(found, x @ held.T, atol=1e-3)


def test_a_two_way_prompt_is_never_cut(new_backend, monkeypatch):
    monkeypatch.setattr(batching, "_LONGEST_PIECE", 17)
    assert_agrees(new_backend(), PLANS["attentions"], two_way=45)


def test_a_cache_of_halves(new_backend):
    assert_agrees(new_backend(), dataclasses.replace(PLANS["attentions"], half_cache=True), 2e-3)


def test_attention_where_it_takes_no_views(new_backend):
    backend = new_backend()
    backend.device.attends_to_views = False
    assert_agrees(backend, PLANS["attentions"])


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.08), ("float16", 0.01)])
@pytest.mark.parametrize("name", ["products", "attentions", "within_rows", "shifts"])
def test_narrow_products_leave_the_rest_in_float32(new_backend, name, dtype, tolerance):
    whole = dataclasses.replace(PLANS[name], half_cache=True)
    assert_agrees(
        new_backend(dtype), whole, tolerance if name in ("products", "attentions") else 1e-4
    )


def test_float16_takes_inputs_beyond_its_range_and_refuses_such_weights(new_backend):
    x, matrix = np.random.default_rng(0).normal(size=(4, 24)) * 1e7, floats(40)
    found = run(plan.linear(fed(x), matrix), 4, new_backend("float16"))
    np.testing.assert_allclose(found, x @ matrix.parts[0].T, atol=1e5)
    huge = plan.Floats((matrix.parts[0] * 1e7,))
    with pytest.raises(DunnockError, match=r"too large for float16.*bfloat16"):
        run(plan.linear(fed(x), huge), 4, new_backend("float16"))


@pytest.mark.parametrize("scoring", [None, ops.Scoring(ops.Map((ops.Instruction("copy", (0,)),)))])
@pytest.mark.parametrize("port", [1, 2])
def test_a_nan_reaches_only_the_rows_that_see_it(new_backend, scoring, port):
    ports = np.random.default_rng(1).normal(size=(3, 40, 1, 8))
    ports[port, 20] = np.nan
    value = Value(ops.Attention(0, 1, 5, scoring), tuple(map(fed, ports)), (1, 8))
    mixed = run(value, 40, new_backend())
    assert np.flatnonzero(np.isnan(mixed).any(axis=(1, 2))).tolist() == [20, 21, 22, 23, 24]


def test_an_index_outside_its_table_is_an_error_but_not_in_padding(new_backend):
    index = plan.apply("to_int", fed([[9], [1], [-1], [2]]))
    whole, backend = plan.Plan({"out": plan.lookup(floats(3), index)}), new_backend()
    program, cache = backend.compile(whole), backend.new_cache(whole.layout, 0)
    for ids in ([0], [2], [1, 2], [4], [-1]):
        with pytest.raises(ValueError, match="outside its table"):
            backend.run(program, cache, [(ids, 0, [], len(ids), 0, 0)])
    # Padding has the token 0.
    assert len(backend.run(program, cache, [([3], 0, [], 1, 0, 0)] * 3)["out"]) == 3


@pytest.mark.parametrize(
    ("span", "words"),
    [
        (([], 0, [0], 0, 0, 0), "at least one token"),
        (([1], 0, [0], 2, 0, 0), "no more are wanted"),
        (([1], 32, [0], 1, 0, 0), "too few pages"),
        (([1], 0, [20], 1, 0, 0), "outside the cache"),
        (([1], CONTEXT, list(range(11)), 1, 0, 0), "outside its table"),
        (([1, 2], 0, [0], 1, 2, 0), "two-way"),
    ],
)
def test_a_bad_span_never_reaches_the_device(span, words):
    whole, backend = PLANS["scored_attentions"], TorchBackend(Recording())
    with pytest.raises(ValueError, match=words):
        backend.run(backend.compile(whole), backend.new_cache(whole.layout, 20), [span])


def test_a_few_recordings_serve_every_decoding_step(monkeypatch):
    monkeypatch.setattr(storage, "_FIRST_BYTES", 1 << 24)
    x = embedded(1, 8)
    whole, backend = (
        plan.Plan({"out": plan.attention(x, x, x, channel=0)}),
        TorchBackend(Recording()),
    )
    steps = [[(100, 1)] * 8] + [[(1, 1)] * (8 - n // 8) + [None] * (n // 8) for n in range(60)]
    assert_agrees(backend, whole, steps=steps)
    # 8 sequences of up to 128 keys, and then 8, 4, 2 and 1 of up to 256.
    assert backend.device.recordings == 5
