"""A model with every op and weight format, and a way to compare plans.

`tests/store/version-1.dunnock` is `sample()`, saved in version 1. It is never made again: a new op
gets a new sample, as `version-1-int4.dunnock` is `sample_at_4_bits()`, and `version-1.draft` is
`sample_head()`.
"""

import dataclasses

import numpy as np

from dunnock.dtypes import BFLOAT16, to_float32
from dunnock.plan import Floats, Int4, Int8, Plan, Ternary, Value, apply, constant, ops
from dunnock.plan.weights import Int4Rows, Int8Rows
from dunnock.store import DraftHead, Stored
from dunnock.text.vocabulary import Characters

CONTEXT = 6
UNARY = (
    "copy abs round floor sqrt exp expm1 log log1p erf softplus cos sin relu sigmoid tanh silu "
    "gelu gelu_tanh"
)
BINARY = "add subtract multiply divide power maximum minimum atan2 less less_equal equal"


def numbers(*shape, salt=0):
    """Exact in every float type, and the same on every machine and in every NumPy."""
    counts = np.arange(salt, salt + np.prod(shape, dtype=int)).reshape(shape)
    return ((counts * 37 % 31 - 15) / 32).astype(np.float32)


def floats(rows, columns, salt=0):
    return Floats((numbers(rows, columns, salt=salt),))


def int8(rows, columns, kept_columns=()):
    codes = (numbers(rows, 64) * 256).astype(np.int8)
    scales, kept = numbers(rows) / 256, numbers(rows, len(kept_columns)).astype(np.float16)

    def read(start, stop):
        return Int8Rows(codes[start:stop], scales[start:stop], kept[start:stop])

    return Int8((rows, columns), read, kept_columns, kept.dtype)


def int4(rows, columns, kept_columns=()):
    whole = Int4Rows(
        (numbers(rows, 32) * 256 + 128).astype(np.uint8),
        (numbers(rows, 2, salt=1) * 256).astype(np.int8),
        numbers(rows) / 256,
        numbers(rows, len(kept_columns)).astype(np.float16),
    )

    def read(start, stop):
        return Int4Rows._make(part[start:stop] for part in whole)

    return Int4((rows, columns), read, kept_columns, whole.kept.dtype)


def ternary(rows, columns):
    trits = np.rint(numbers(rows, columns) * 3).astype(np.int8)
    return Ternary((rows, columns), lambda start, stop: trits[start:stop], 0.25)


def value(op, operands, *shape):
    return Value(op, tuple(operands), shape)


def _attentions(x):
    heads = x.reshape(2, 4)
    angle = apply("to_float", value(ops.Input("position"), []))
    turns = [apply(name, angle * constant([1, 0.5])) for name in ("cos", "sin")]
    turned = value(ops.Rope(True), [heads, *turns], 2, 4)
    steps = [("multiply", (1, 2)), ("add", (0, 5)), ("add", (6, 3)), ("add", (7, 4))]
    program = ops.Map(tuple(ops.Instruction(*step) for step in steps))
    tables = numbers(2, 3), numbers(1, CONTEXT, CONTEXT)
    scoring = ops.Scoring(program, 1, tables, False, numbers(2))
    first = value(ops.Attention(0, 0.5, 3), [turned, turned, heads], 2, 4)
    return (first + value(ops.Attention(1, 0.25, None, scoring), [heads] * 3, 2, 4)).reshape(8)


def _scan(x, shared):
    state, given = value(ops.Port(0), [], 8), value(ops.Port(1), [], 8)
    new = apply("tanh", value(shared, [state], 8) + given)
    return value(ops.Scan(Plan({"result": new * 2, "state": new}), 0), [x], 8)


def _functions(x):
    positive = apply("sigmoid", x) + 0.25
    results = [apply(name, positive) for name in UNARY.split()]
    results += [apply(name, positive, 0.7) for name in BINARY.split()]
    return sum(results, apply("where", apply("less", x, 0), x, 1)) / 32


def sample():
    token = value(ops.Input("token"), [])
    embedding = int8(5, 8, (1, 6))
    halves = Floats((numbers(3, 8).astype(np.float16), numbers(5, 8, salt=1).astype(np.float16)))
    brain = Floats(((numbers(8, 8).view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16),))
    shared = ops.Linear(halves, numbers(8))

    x = value(ops.Lookup(embedding), [token], 8)
    x += value(ops.Lookup(floats(CONTEXT, 8)), [value(ops.Input("position"), [])], 8)
    pair = value(ops.Hash((3, 2**30 + 1), 7), [token, value(ops.Shift(2, 1), [token])])
    x += value(ops.Lookup(brain), [pair], 8)
    x = value(ops.Norm(True, 1e-5, numbers(8) + 1, numbers(8, salt=2)), [x], 8)
    x += _attentions(value(shared, [x], 8))
    x += _scan(x, shared) + _functions(x)

    scores = value(ops.Softmax(), [value(ops.Linear(floats(3, 8, 5)), [x], 3)], 3)
    chosen = value(ops.TopK(True), [scores], 2)
    experts = ops.Experts(tuple(floats(8, 8, salt) for salt in range(3)), numbers(3, 8))
    shares = value(ops.Pick(), [scores, chosen], 2).reshape(1, 1, 2)
    answers = value(experts, [x, chosen], 2, 8).reshape(1, 2, 8)
    x += value(ops.MatMul(False), [shares, answers], 1, 1, 8).reshape(8)

    spread = value(ops.Take(tuple(n * 3 % 8 for n in range(24))), [x], 8, 3)
    x = value(ops.Concat(), [value(ops.Reduce("max"), [spread], 8)[::2], x[2:4], x[6:]], 8)
    x += value(ops.Take((7, 6, 5, 4, 3, 2, 1, 1)), [value(ops.Linear(ternary(8, 8)), [x], 8)], 8)
    logits = value(ops.Head(embedding), [value(ops.Norm(False, 1e-6), [x], 8)], 5)
    tokenizer = Characters(dict(enumerate(["<s>", "a", "é", " ", "\n"])), "a table")
    facts = {"family": "sample", "loss": 1.5, "defaults": {"stop_tokens": [0]}}
    return Stored(Plan({"logits": logits}, True), CONTEXT, facts, 0, False, tokenizer)


def sample_at_4_bits():
    embedding = floats(5, 8)
    x = value(ops.Lookup(embedding), [value(ops.Input("token"), [])], 8)
    x = value(ops.Linear(int4(8, 8)), [x], 8)
    logits = value(ops.Head(int4(5, 8, (1, 6)), numbers(5), embedding), [x], 5)
    return Stored(Plan({"logits": logits}, True), CONTEXT, {"bits": 4, "mean_kl": 0.25})


def sample_head():
    given, table = value(ops.Given(), [], 10), int8(5, 8)
    hint = apply("to_int", given[8:9].reshape())
    x = given[:8] + value(ops.Lookup(table), [value(ops.Input("token"), [])], 8)
    x += value(ops.Lookup(table), [hint], 8)
    logits = value(ops.Linear(floats(3, 8), numbers(3)), [x], 3)
    outputs = {"logits": logits, "rivals": x[:2], "features": x}
    return DraftHead(Plan(outputs), 64, np.array([0, 2, 3]), 5, "ckpt.pt", "0123456789abcdef")


def spelled_out(thing, seen=None):
    """Plain data that is equal for two plans just if they are alike, down to what they share."""
    seen = {} if seen is None else seen
    if isinstance(thing, np.ndarray):
        return str(thing.dtype), to_float32(thing).tolist()
    if isinstance(thing, tuple):
        return [spelled_out(each, seen) for each in thing]
    if not dataclasses.is_dataclass(thing):
        return thing
    if thing in seen:
        return seen[thing]
    seen[thing] = len(seen)
    if isinstance(thing, Plan):
        values = [spelled_out(each, seen) for each in thing.values]
        return values, {name: seen[each] for name, each in thing.outputs.items()}, thing.half_cache
    if isinstance(thing, Floats | Int8 | Int4 | Ternary):
        extras = [getattr(thing, name, None) for name in ("scale", "kept_columns", "kept_dtype")]
        return thing.shape, spelled_out(thing.read(0, thing.shape[0]), seen), extras
    fields = [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    return type(thing).__name__, spelled_out(tuple(fields), seen)
