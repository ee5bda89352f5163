"""Random plans whose ops mostly fit their operands, so that they reach the runner.

A changed manifest seldom does that. These have the odd shapes, sharing and sizes of no real model.
"""

import math

from dunnock.plan import Plan, apply, constant, ops
from dunnock.store import Stored
from dunnock.text.tokenizer import ByteTokenizer
from fuzz.mutating import FLOATS
from support.stored import BINARY, UNARY, floats, int4, int8, numbers, ternary, value

_TOKENS, _CONTEXT = 40, 70
_LENGTHS = [1, 1, 2, 2, 3, 4, 5, 8, 15, 16, 17, 31, 32, 33, 63, 64]
_EXTREMES = [1, 2, 31, 32, 33, 2**24, 2**26 - 1, 2**31 - 1]
_LARGEST_WITH_WEIGHTS = 4096


def random_model(random):
    token, position = (value(ops.Input(name), []) for name in ("token", "position"))
    first = value(ops.Lookup(floats(_TOKENS, 12)), [token], 12)
    grower = _Grower(random, [first], [token, position])
    grower.grow(random.randint(1, 10), _Grower.WITHIN_ROWS + _Grower.ACROSS_ROWS)
    x, (matrix, columns) = grower.everything(), grower.matrix(_TOKENS, 8)
    head = ops.Head(matrix, None, random.choice([None, floats(_TOKENS, columns)]))
    logits = value(head, [grower.shaped(columns, source=x)], _TOKENS)
    outputs = {"logits": random.choice([logits, logits, apply("tanh", logits), x])}
    if random.random() < 0.2:
        outputs["other"] = random.choice(grower.values)
    plan = Plan(outputs, random.random() < 0.5)
    return Stored(plan, _CONTEXT, {"bits": 4}, 0, random.random() < 0.1, ByteTokenizer())


class _Grower:
    WITHIN_ROWS = (
        *("map", "stretch", "constant", "linear", "experts", "lookup", "reduce", "matmul"),
        *("norm", "softmax", "top_k", "hash", "rope", "view", "pick", "round_off"),
    )
    ACROSS_ROWS = ("attention", "attention", "shift", "scan", "scan")

    def __init__(self, random, values, integers):
        self.random, self.values, self.integers = random, values, integers
        self.channels = self.states = 0

    def grow(self, count, kinds):
        for _ in range(count):
            new = getattr(self, self.random.choice(kinds))()
            (self.integers if new.is_integer else self.values).append(new)

    def everything(self):
        """A value that needs all the others."""
        parts = [*self.values, *(apply("to_float", each) for each in self.integers)]
        parts = [self.shaped(3, source=each) for each in parts]
        return value(ops.Concat(), parts, 3 * len(parts))

    def length(self):
        return self.random.choice(_LENGTHS)

    def flag(self):
        return self.random.random() < 0.5

    def any(self):
        return self.random.choice(self.values)

    def shaped(self, *shape, source=None):
        """A view if there is room for one, or else a gather or a broadcast."""
        source, size = source or self.any(), math.prod(shape)
        if size <= source.size:
            start = self.random.choice([0, source.size - size])
            return value(ops.Take(range(start, start + size)), [source], *shape)
        if size > _LARGEST_WITH_WEIGHTS:
            return value(_program(["copy"]), [self.shaped(source=source)], *shape)
        return value(ops.Take(tuple(n % source.size for n in range(size))), [source], *shape)

    def indices(self, *shape, below):
        if self.integers and self.random.random() < 0.3:
            return self.shaped(*shape, source=self.random.choice(self.integers))
        return self.shaped(*shape, source=value(ops.TopK(True), [self.shaped(below)], 1))

    def matrix(self, rows, columns):
        kept = tuple(self.random.sample(range(columns), self.random.choice([0, 0, 1, columns])))
        kinds = [floats(rows, columns), floats(rows, columns), ternary(rows, columns)]
        kinds += [int8(rows, columns, kept), int4(rows, columns, kept)]
        return self.random.choice(kinds), columns

    def map(self):
        x, count = self.any(), self.random.choice([1, 1, 1, 1, 3, 3, 126, 127])
        small = self.shaped(*(self.random.choice([1, n]) for n in x.shape))
        names = self.random.choices((UNARY + " " + BINARY).split(), k=count)
        return value(_program(names, 2), [x, small], *x.shape)

    def stretch(self):
        axes = self.random.choice([1, 2, 3, 7, 7, 17])
        lengths = {1: [self.length(), 2**17, 2**24], 2: _LENGTHS, 17: [1]}.get(axes, [1, 2, 3])
        shape = self.random.choices(lengths, k=axes)
        small = self.shaped(*(self.random.choice([1, n]) for n in shape))
        return value(_program(["copy"]), [small], *shape)

    def constant(self):
        return constant(numbers(self.length()) * self.random.choice([1, 1, 1e38, math.nan]))

    def linear(self):
        matrix, columns = self.matrix(rows := self.length(), self.length())
        bias = numbers(rows) if self.flag() else None
        return value(ops.Linear(matrix, bias), [self.shaped(columns)], rows)

    def experts(self):
        matrix, columns = self.matrix(rows := self.length(), self.length())
        count, chosen = self.random.randint(1, 4), self.length()
        op = ops.Experts((matrix,) * count, numbers(count, rows) if self.flag() else None)
        x = self.shaped(*[chosen] * self.flag(), columns)
        return value(op, [x, self.indices(chosen, below=count)], chosen, rows)

    def lookup(self):
        matrix, columns = self.matrix(rows := self.random.choice([3, _CONTEXT]), self.length())
        return value(ops.Lookup(matrix), [self.indices(below=rows)], columns)

    def reduce(self):
        x = self.any()
        return value(ops.Reduce(self.random.choice(["sum", "max"])), [x], *x.shape[:-1])

    def matmul(self):
        batch, transposed = self.random.randint(1, 3), self.flag()
        m, k, n = [4096] * 3 if self.random.random() < 0.05 else (self.length() for _ in "mkn")
        b = self.shaped(batch, *((n, k) if transposed else (k, n)))
        return value(ops.MatMul(transposed), [self.shaped(batch, m, k), b], batch, m, n)

    def norm(self):
        x, epsilon = self.any(), self.random.choice([1e-5, self.random.choice(FLOATS)])
        return value(ops.Norm(self.flag(), epsilon), [x], *x.shape)

    def softmax(self):
        return value(ops.Softmax(), [x := self.any()], *x.shape)

    def top_k(self):
        x = self.any().reshape(-1)
        return value(ops.TopK(self.flag()), [x], self.random.choice([1, x.size]))

    def hash(self):
        op = ops.Hash((2**63 - 1, 3), self.random.choice(_EXTREMES))
        return value(op, [self.indices(below=3), self.indices(below=9)])

    def rope(self):
        pairs = self.length()
        x = self.shaped(self.length(), 2 * pairs + self.random.randrange(3))
        return value(ops.Rope(self.flag()), [x, self.shaped(pairs), self.shaped(pairs)], *x.shape)

    def view(self):
        x = self.any()
        for _ in range(self.random.choice([1] * 9 + [self.random.randrange(900)])):
            x = x.reshape(-1)
        return x[:: self.random.choice([1, -1, 2])]

    def pick(self):
        x, count = self.random.choice(self.values + self.integers), self.length()
        return value(ops.Pick(), [x, self.indices(count, below=min(x.size, 9))], count)

    def round_off(self):
        return apply("to_int", self.any() * self.random.choice([0.1, 9, 1e12]))

    def attention(self):
        groups, size, width = self.random.randint(1, 3), self.length(), self.length()
        heads, scoring = groups * self.random.choice([1, 2, 5, 49]), None
        if self.flag():
            terms, own = self.random.choice([0, 1, size]), self.random.choice([1, heads])
            tables = numbers(own, self.length()), numbers(1, _CONTEXT, _CONTEXT + 1)
            program = _program(["add", "tanh"], 3 + 2 * terms)
            sinks = numbers(heads) if self.flag() else None
            scoring = ops.Scoring(program, terms, tables, self.flag(), sinks)
        window = self.random.choice([None, *_EXTREMES])
        op = ops.Attention(self.channels, self.random.choice([0.5] * 20 + FLOATS), window, scoring)
        self.channels += 1
        shapes = (heads, size), (groups, size), (groups, width)
        return value(op, [self.shaped(*each) for each in shapes], heads, width)

    def shift(self):
        x = self.random.choice(self.values + self.integers)
        self.channels += 1
        return value(ops.Shift(self.channels - 1, self.random.choice(_EXTREMES)), [x], *x.shape)

    def scan(self):
        operands = self.random.choices(self.values + self.integers[:1], k=self.random.randrange(3))
        size = self.length()
        shapes = [(size,), *(each.shape for each in operands)]
        ports = [value(ops.Port(n), [], *shape) for n, shape in enumerate(shapes)]
        body = _Grower(self.random, ports, [])
        body.grow(self.random.randrange(4), self.WITHIN_ROWS)
        result = self.random.choice([body.any(), body.values[-1], body.everything()])
        state = body.shaped(size, source=body.values[-1])
        self.states += 1
        op = ops.Scan(Plan({"result": result, "state": state}), self.states - 1)
        return value(op, operands, *result.shape)


def _program(names, operands=1):
    """Each function takes the latest values."""
    steps = []
    for latest, name in enumerate(names, operands - 1):
        count = 2 if name in BINARY.split() else 1
        steps.append(ops.Instruction(name, (latest, latest - 1)[:count]))
    return ops.Map(tuple(steps))
