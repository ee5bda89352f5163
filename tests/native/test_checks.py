"""The core refuses every shape and index that would take it out of bounds."""

import numpy as np
import pytest

from dunnock import _native, plan
from dunnock._native import Format, Function, Slot, Source
from dunnock.backends.native import NativeBackend
from support.plans import fed

ISA = _native.Isa(_native.instruction_sets()[0])
RUNNER = _native.Runner(ISA, 1)
LAYOUT = _native.Layout([(2, 4, 4, False), (1, 0, 4, False)], [4])
FLOATS = _native.Matrix(RUNNER, Format.float32, 10, 8)
CODES = _native.Matrix(RUNNER, Format.int8, 10, 8)
COPY = [(Function.copy, 0, 0)]


def frame(width, offset=0):
    return Slot(_native.FRAME, offset, width)


BAD_OPS = {
    "negative offset": lambda p: p.map([frame(4, -1)], COPY, frame(4), True),
    "huge offset": lambda p: p.map([frame(4, 2**31 - 2)], COPY, frame(4), True),
    "empty slot": lambda p: p.map([frame(0)], COPY, frame(0), True),
    "no such space": lambda p: p.map([Slot(5, 0, 4)], COPY, frame(4), True),
    "negative space": lambda p: p.map([Slot(-1, 0, 4)], COPY, frame(4), True),
    "past the constants": lambda p: p.map([Slot(1, 0, 4)], COPY, frame(4), True),
    "written constant": lambda p: p.map([frame(1)], COPY, p.constant(np.ones(1, "f")), True),
    "past an output": lambda p: p.map([frame(33)], COPY, Slot(p.output("x", 4).space, 0, 33), True),
    "output for all rows": lambda p: p.map([frame(4)], COPY, p.output("x", 4), False),
    "map widths": lambda p: p.map([frame(3)], COPY, frame(4), True),
    "map reads ahead": lambda p: p.map([frame(4)], [(Function.copy, 1, 0)], frame(4), True),
    "empty map": lambda p: p.map([frame(4)], [], frame(4), True),
    "wide input": lambda p: p.input(Source.token, frame(2), True),
    "lookup width": lambda p: p.lookup(FLOATS, frame(1), frame(7), True),
    "gather index": lambda p: p.gather(frame(4), [4], frame(1), True),
    "gather count": lambda p: p.gather(frame(4), [0, 1], frame(1), True),
    "norm size": lambda p: p.norm(frame(8), 3, True, 0.0, None, None, frame(8), True),
    "norm of nothing": lambda p: p.norm(frame(8), 0, True, 0.0, None, None, frame(8), True),
    "norm gain": lambda p: p.norm(frame(8), 4, True, 0.0, frame(3), None, frame(8), True),
    "rope pairs": lambda p: p.rope(frame(8), 4, True, frame(3), frame(3), frame(8), True),
    "round width": lambda p: p.round(Format.int8, frame(8), frame(8), True),
    "linear input": lambda p: p.linear(FLOATS, frame(7), None, None, frame(32), True),
    "linear output": lambda p: p.linear(FLOATS, frame(8), None, None, frame(10), True),
    "linear bias": lambda p: p.linear(FLOATS, frame(8), None, frame(10), frame(32), True),
    "unrounded input": lambda p: p.linear(CODES, frame(8), None, None, frame(32), True),
    "nothing kept": lambda p: p.linear(FLOATS, frame(8), frame(2), None, frame(32), True),
    "no such channel": lambda p: p.remember(2, frame(8), frame(8)),
    "key width": lambda p: p.remember(0, frame(4), frame(8)),
    "query width": lambda p: p.attention(0, frame(12), 1.0, 0, frame(12), True),
    "mixed width": lambda p: p.attention(0, frame(16), 1.0, 0, frame(8), True),
    "no keys": lambda p: p.attention(1, frame(8), 1.0, 0, frame(8), True),
    "missing keys": lambda p: p.remember(0, None, frame(8)),
    "shift ahead": lambda p: p.shift(1, -1, frame(4), frame(4), True),
    "shift width": lambda p: p.shift(1, 1, frame(4), frame(3), True),
    "softmax size": lambda p: p.softmax(frame(8), 3, frame(8), True),
    "top-k count": lambda p: p.top_k(frame(2), True, frame(3), True),
    "hash modulus": lambda p: p.hash([frame(1)], [3], 0, frame(1), True),
    "no experts": lambda p: p.experts([], frame(1), [frame(8)], None, frame(10), True),
    "mixed experts": lambda p: p.experts(
        [FLOATS, CODES], frame(1), [frame(8)], None, frame(10), True
    ),
    "expert inputs": lambda p: p.experts([FLOATS], frame(2), [frame(8)], None, frame(20), True),
    "expert input": lambda p: p.experts([FLOATS], frame(1), [frame(7)], None, frame(10), True),
    "expert biases": lambda p: p.experts(
        [FLOATS], frame(1), [frame(8)], frame(10), frame(10), True
    ),
    "expert output": lambda p: p.experts([FLOATS], frame(1), [frame(8)], None, frame(9), True),
    "negative window": lambda p: p.attention(0, frame(8), 1.0, -1, frame(8), True),
}


def raw(rows, width):
    return np.zeros((rows, width), np.uint8)


def candidates(vocabulary=4):
    result = _native.Candidates(ISA, vocabulary, 1.0)
    result.reset(np.zeros((1, 4), "f"), 0)
    return result


BAD_CALLS = {
    "empty matrix": lambda: _native.Matrix(RUNNER, Format.float32, 0, 8),
    "too many columns": lambda: _native.Matrix(RUNNER, Format.int8, 1, 2**17 + 1),
    "kept column": lambda: _native.Matrix(RUNNER, Format.int8, 10, 8, FLOATS, [*range(1, 9)]),
    "kept rows": lambda: _native.Matrix(RUNNER, Format.int8, 11, 8, FLOATS, [*range(8)]),
    "too many rows": lambda: FLOATS.pack(0, raw(11, 32)),
    "short rows": lambda: FLOATS.pack(0, raw(10, 28)),
    "mid panel": lambda: FLOATS.pack(1, raw(1, 32)),
    "no scales": lambda: CODES.pack(0, raw(10, 64)),
    "few scales": lambda: CODES.pack(0, raw(10, 64), np.ones(9, "f")),
    "few codes": lambda: ISA.round_weights(
        Format.float32, raw(2, 32), np.zeros((2, 8), "b"), np.ones(2, "f")
    ),
    "empty channel": lambda: _native.Layout([(1, 4, 0, False)], []),
    "no pages": lambda: _native.Cache(LAYOUT, 0, 1),
    "copy outside": lambda: RUNNER.copy_page(_native.Cache(LAYOUT, 2, 1), 0, 2),
    "no threads": lambda: _native.Runner(ISA, 0),
    "other layout": lambda: RUNNER.run(
        _native.Program(ISA, LAYOUT), _native.Cache(_native.Layout([], []), 1, 1), []
    ),
    "unknown set": lambda: _native.Isa("sse"),
    "wide vocabulary": lambda: candidates(5),
    "no such row": lambda: candidates().reset(np.zeros((1, 4), "f"), 1),
    "strided logits": lambda: candidates().reset(np.zeros((1, 8), "f")[:, ::2], 0),
    "few logits": lambda: candidates().replace(np.zeros(3, "f")),
    "no such token": lambda: candidates().logprob(4),
    "keep none": lambda: candidates().keep_best(0),
}

# tokens, start, pages, wanted, two_way
BAD_SPANS = {
    "no tokens": ([], 0, [0], 0, 0),
    "token too high": ([3], 0, [0], 1, 0),
    "negative token": ([-1], 0, [0], 1, 0),
    "negative start": ([0], -1, [0], 1, 0),
    "huge start": ([0], 2**31 - 1, [0], 1, 0),
    "too few pages": ([0], 32, [0], 1, 0),
    "page too high": ([0], 0, [2], 1, 0),
    "negative page": ([0], 0, [-1], 1, 0),
    "too many wanted": ([0], 0, [0], 2, 0),
    "negative wanted": ([0], 0, [0], -1, 0),
    "two-way past the end": ([0], 0, [0], 1, 2),
}


@pytest.mark.parametrize("name", BAD_OPS)
def test_bad_ops(name):
    with pytest.raises(ValueError, match=r"\w"):
        BAD_OPS[name](_native.Program(ISA, LAYOUT))


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_calls(name):
    with pytest.raises(ValueError, match=r"\w"):
        BAD_CALLS[name]()


@pytest.mark.parametrize("name", BAD_SPANS)
def test_bad_spans_leave_the_runner_working(name):
    heads = fed(np.arange(12).reshape(3, 1, 4))
    whole = plan.Plan({"out": plan.attention(heads, heads, heads, channel=0)})
    backend = NativeBackend(2)
    program, cache = backend.compile(whole), backend.new_cache(whole.layout, 2)
    with pytest.raises(ValueError, match=r"\w"):
        backend.run(program, cache, [(*BAD_SPANS[name], 0)])
    outputs = backend.run(program, cache, [([2], 0, [1], 1, 0, 0)])
    assert np.asarray(outputs["out"]).tolist() == [[8, 9, 10, 11]]
