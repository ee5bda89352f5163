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
NO_CACHE = _native.Layout([], [])
FLOATS = _native.Matrix(RUNNER, Format.float32, 10, 8)
CODES = _native.Matrix(RUNNER, Format.int8, 10, 8)
COPY = [(Function.copy, (0, 0, 0))]


def frame(width, offset=0):
    return Slot(_native.FRAME, offset, width)


def copy(program, source, target, wanted_only=True):
    program.map([(source, 1, 1, 1)], COPY, target, wanted_only)


def body(*widths, layout=NO_CACHE):
    program = _native.Program(ISA, layout)
    for width in widths:
        program.port(width)
    return program


def scored(program, terms=0, table=None):
    tables = [(program.constant(np.ones(8, "f")), *table)] if table else []
    scoring = _native.Scoring(COPY, terms, tables, True, [])
    program.attention(0, frame(8), 1.0, 0, scoring, frame(8), True)


BAD_OPS = {
    "negative offset": lambda p: copy(p, frame(4, -1), frame(4)),
    "huge offset": lambda p: copy(p, frame(4, 2**31 - 2), frame(4)),
    "empty slot": lambda p: copy(p, frame(0), frame(0)),
    "no such space": lambda p: copy(p, Slot(5, 0, 4), frame(4)),
    "negative space": lambda p: copy(p, Slot(-1, 0, 4), frame(4)),
    "past the constants": lambda p: copy(p, Slot(1, 0, 4), frame(4)),
    "written constant": lambda p: copy(p, frame(1), p.constant(np.ones(1, "f"))),
    "past an output": lambda p: copy(p, frame(33), Slot(p.output("x", 4).space, 0, 33)),
    "output for all rows": lambda p: copy(p, frame(4), p.output("x", 4), False),
    "map widths": lambda p: copy(p, frame(3), frame(4)),
    "map reads ahead": lambda p: p.map(
        [(frame(4), 1, 1, 1)], [(Function.copy, (0, 0, 1))], frame(4), True
    ),
    "empty map": lambda p: p.map([(frame(4), 1, 1, 1)], [], frame(4), True),
    "map period": lambda p: p.map([(frame(2), 1, 2, 3)], COPY, frame(8), True),
    "map block": lambda p: p.map([(frame(4), 1, 3, 2)], COPY, frame(8), True),
    "map repeat": lambda p: p.map([(frame(4), 1, 4, 0)], COPY, frame(8), True),
    "turn size": lambda p: p.turn(frame(8), 3, 0, 0, 0, frame(8), True),
    "turn of nothing": lambda p: p.turn(frame(8), 0, 0, 0, 0, frame(8), True),
    "turn output": lambda p: p.turn(frame(8), 4, 0, 0, 0, frame(4), True),
    "turn of one number": lambda p: p.turn(frame(8), 4, 3, 0, 0, frame(8), True),
    "turn past its vector": lambda p: p.turn(frame(8), 4, -1, 0, 0, frame(8), True),
    "turn site": lambda p: p.turn(frame(8), 4, 0, -1, 0, frame(8), True),
    "turn head": lambda p: p.turn(frame(8), 4, 0, 0, -1, frame(8), True),
    "pick count": lambda p: p.pick(frame(4), frame(2), frame(3), True),
    "reduce size": lambda p: p.reduce(_native.Reduction.sum, frame(8), frame(3), True),
    "matmul shape": lambda p: p.matmul(frame(6), frame(6), 1, 2, 3, 2, False, frame(6), True),
    "matmul sign": lambda p: p.matmul(frame(1), frame(1), 1, -1, -1, -1, False, frame(1), True),
    "too many terms": lambda p: scored(p, terms=5),
    "negative terms": lambda p: scored(p, terms=-1),
    "table size": lambda p: scored(p, table=(2, 0, 5)),
    "table heads": lambda p: scored(p, table=(4, 0, 2)),
    "past a port": lambda p: copy(p, frame(5), Slot(p.port(4).space, 0, 5)),
    "linear on a port": lambda p: p.linear(FLOATS, p.port(8), None, None, frame(32), True),
    "ports and outputs": lambda p: (p.port(4), p.output("x", 4)),
    "no such state": lambda p: p.scan(body(4, 2), 1, [], frame(2)),
    "state width": lambda p: p.scan(body(5, 2), 0, [], frame(2)),
    "operand width": lambda p: p.scan(body(4, 3, 2), 0, [frame(2)], frame(2)),
    "missing operand": lambda p: p.scan(body(4, 2, 2), 0, [], frame(2)),
    "body with a cache": lambda p: p.scan(body(4, 2, layout=LAYOUT), 0, [], frame(2)),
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
    "query width": lambda p: p.attention(0, frame(12), 1.0, 0, None, frame(12), True),
    "mixed width": lambda p: p.attention(0, frame(16), 1.0, 0, None, frame(8), True),
    "no keys": lambda p: p.attention(1, frame(8), 1.0, 0, None, frame(8), True),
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
    "negative window": lambda p: p.attention(0, frame(8), 1.0, -1, None, frame(8), True),
}


def raw(rows, width):
    return np.zeros((rows, width), np.uint8)


def candidates(vocabulary=4):
    result = _native.Candidates(ISA, vocabulary, 1.0)
    result.reset(np.zeros((1, 4), "f"), 0)
    return result


def run_spans(*spans):
    RUNNER.run(_native.Program(ISA, LAYOUT), _native.Cache(LAYOUT, 2, 2), spans)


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
    "empty state": lambda: _native.Layout([], [0]),
    "no slots": lambda: _native.Cache(LAYOUT, 1, 0),
    "slot outside": lambda: RUNNER.copy_slot(_native.Cache(LAYOUT, 1, 2), 2, 0),
    "span's slot": lambda: run_spans(([0], 0, [0], 1, 0, 2)),
    "shared slot": lambda: run_spans(([0], 0, [0], 1, 0, 1), ([0], 0, [1], 1, 0, 1)),
    "two-way state": lambda: run_spans(([0, 0], 0, [0], 1, 2, 0)),
    "body alone": lambda: RUNNER.run(body(4), _native.Cache(NO_CACHE, 0, 0), []),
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
