"""Packs whose parts fit each other, but which no back end could run, or only at a vast cost."""

import functools

import numpy as np
import pytest

import dunnock
from dunnock import DunnockError, _native
from dunnock.backends.native.frame import Frame
from dunnock.plan import Floats, Plan, apply, constant, ops
from dunnock.store import Stored, open_stored, save
from dunnock.text.tokenizer import ByteTokenizer
from fuzz.packs import rewrite, with_facts
from support.stored import floats, int8, numbers, value

TOKEN = value(ops.Input("token"), [])
X = value(ops.Lookup(floats(8, 8)), [TOKEN], 8)
COPY = ops.Instruction("copy", (0,))


def packed(folder, x, context=16):
    logits = value(ops.Take((0,) * 8), [x], 8)
    stored = Stored(Plan({"logits": logits}), context, {}, tokenizer=ByteTokenizer())
    save(folder / "pack", with_facts(stored))
    return folder / "pack"


def stretched(*shape):
    return value(ops.Map((COPY,)), [X[:1]], *shape)


def repeated(step, count, x=X):
    return functools.reduce(lambda each, _: step(each), range(count), x)


def looped(count):
    op = ops.Linear(Floats((np.eye(512, dtype=np.float32),)))
    return repeated(lambda x: value(op, [x], 512), count, stretched(512))


def mapped(count):
    return value(ops.Map((COPY,) * count), [X], 8)


def chosen(matrix):
    return value(ops.Experts((matrix,)), [X, value(ops.TopK(True), [X[:1]], 1)], 1, 8)


def product(size):
    return value(ops.MatMul(False), [stretched(1, size, size)] * 2, 1, size, size)


def parts(count):
    return value(ops.Lookup(Floats((numbers(512, 64),) * count)), [TOKEN], 64)


@pytest.mark.parametrize(
    ("make", "within", "beyond", "cause"),
    [
        (mapped, 127, 128, "a map, does not fit"),
        (chosen, int8(8, 8), int8(8, 8, (1,)), "a experts, does not fit"),
        (lambda axes: stretched(*[1] * axes), 16, 17, "over 16 axes"),
        (lambda count: repeated(lambda x: x.reshape(8), count), 255, 256, "run of views"),
        (stretched, 10**6, 2**21, "floats for one token"),
        (product, 128, 512, "multiplications for one token"),
        (looped, 256, 400, "multiplications for one token"),
        (parts, 100, 200, "repeat its tensors"),
    ],
)
def test_what_is_within_a_limit_runs_and_the_rest_is_refused(tmp_path, make, within, beyond, cause):
    assert dunnock.load(packed(tmp_path, make(within))).generate([1], max_tokens=1).tokens
    with pytest.raises(DunnockError, match=cause):
        open_stored(packed(tmp_path, make(beyond)))


def test_a_context_that_the_runner_cannot_count_is_refused(tmp_path):
    with pytest.raises(DunnockError, match="context is 16,777,217"):
        open_stored(packed(tmp_path, X, 2**24 + 1))


def test_a_tensor_that_many_ops_name_is_read_once(tmp_path):
    array = numbers(8)
    plan = open_stored(packed(tmp_path, X + constant(array) + constant(array))).plan
    first, second = (each.op.array for each in plan.values if isinstance(each.op, ops.Constant))
    assert first is second


def test_a_matrix_has_no_empty_part(tmp_path):
    def empty(manifest, tensors):
        tensors["none"] = np.zeros((0, 8), np.float32)
        manifest["matrices"][0]["parts"].append("none")

    rewrite(path := packed(tmp_path, X), empty)
    with pytest.raises(DunnockError, match="empty part"):
        open_stored(path)


def test_a_computed_index_outside_its_table_is_the_models_fault(tmp_path):
    index = apply("to_int", apply("to_float", TOKEN) * 2)
    model = dunnock.load(packed(tmp_path, value(ops.Lookup(floats(8, 8)), [index], 8)))
    with pytest.raises(DunnockError, match="outside its table"):
        model.logits([4])
    assert model.logits([3])[0, 0] == numbers(8, 8)[6, 0]


def test_a_narrowed_head_cannot_pass_for_weights_as_stored(tmp_path):
    path = packed(tmp_path, value(ops.Head(int8(8, 8), None, floats(8, 8)), [X], 8))
    with pytest.raises(DunnockError, match="pack the model again"):
        dunnock.load(path, bits=8)


def test_a_frame_has_a_limit():
    frame = Frame()
    assert frame.allocate(2**28).space == _native.FRAME
    with pytest.raises(DunnockError, match="floats at once"):
        frame.allocate(1)
