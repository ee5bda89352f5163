"""Small plans that between them hold every op, every function and every weight format."""

import dataclasses

import numpy as np

from dunnock import plan
from dunnock.plan import Value, ops
from dunnock.quantise.int8 import rounded
from support.narrow import four_bits
from support.plans import scan, stored_as

TOKENS, WIDTH, CONTEXT = 50, 24, 320
SITES = 3
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def floats(rows, columns=WIDTH, dtype="float32"):
    return plan.Floats((stored_as(dtype, normal(rows, columns) / columns**0.5)[0],))


def ternary(rows):
    trits = RANDOM.integers(-1, 2, (rows, WIDTH)).astype(np.int8)
    return plan.Ternary(
        trits.shape, lambda start, stop: trits[start:stop], RANDOM.uniform(0.1, 0.3)
    )


def embedded(*shape):
    table = plan.Floats((normal(TOKENS, int(np.prod(shape))),))
    return plan.lookup(table, plan.token()).reshape(*shape)


def functions():
    x, y, z = (embedded(WIDTH) for _ in range(3))
    positive, whole = plan.apply("abs", x) + 0.1, plan.apply("round", y)
    special = dict.fromkeys(("sqrt", "log", "log1p"), (positive,))
    special |= {name: (whole, plan.apply("floor", z)) for name in ("equal", "less_equal")}
    special |= {"power": (positive, y), "where": (whole, x, z), "divide": (y, positive)}
    special |= {"to_float": (plan.apply("to_int", 5 * x),), "less": (x, y)}
    results = {}
    for name, function in plan.FUNCTIONS.items():
        count = function.nin if isinstance(function, np.ufunc) else 1
        if name != "to_int":
            results[name] = plan.apply(name, *special.get(name, (x, y)[:count]))
    return results


def within_rows():
    x, cube = embedded(WIDTH), embedded(2, 3, 4)
    best, places = plan.top_k(plan.apply("round", x), 5)  # with ties
    computed = plan.apply("to_int", plan.apply("sigmoid", x[:2]) * 20)
    results = {name: Value(ops.Reduce(name), (cube,), (2, 3)) for name in ("sum", "max", "min")}
    return results | {
        "broadcast": cube * x[:4] + x[4:7].reshape(3, 1) - x[:1].reshape() + normal(2, 1, 1),
        "matmul": Value(ops.MatMul(False), (cube, x.reshape(2, 4, 3)), (2, 3, 3)),
        "transposed": Value(ops.MatMul(True), (cube, x[:16].reshape(2, 2, 4)), (2, 3, 2)),
        "layer norm": plan.layer_norm(cube, normal(4), normal(4)),
        "bare layer norm": plan.layer_norm(x, None, None),
        "rms norm": plan.rms_norm(x, None, 1e-6),
        "rms norm with bias": Value(ops.Norm(False, 0.1, normal(4), normal(4)), (cube,), (2, 3, 4)),
        "softmax": plan.softmax(cube),
        "best": best,
        "picked": Value(ops.Pick(), (x, places), (5,)),
        "picked by arithmetic": Value(ops.Pick(), (cube, computed), (2,)),
        "reversed": x[::-1],
        "strided": x[3:20:4],
        "taken": Value(ops.Take((7, 7, 0, 19)), (cube,), (2, 2)),
        "joined": Value(ops.Concat(), (cube, plan.constant([5, 6]), x[:2]), (4, 7)),
        "constant": plan.constant(normal(3)),
        "adjacent rope": plan.rotary([1, 0.1], adjacent=True)(x.reshape(4, 6)),
        "split rope": plan.rotary([1, 0.1, 0.01], adjacent=False)(x.reshape(4, 6)),
    }


def ropes():
    """Only neighbours that turn alike may be joined."""
    turn, other = (plan.rotary([1, slow], adjacent=False) for slow in (0.1, 0.3))
    unlike = dataclasses.replace(turn, adjacent=True)
    cases = {
        "neighbours": [(turn, 4, 16, 6), (turn, 16, 22, 6)],
        "later one first": [(turn, 12, 24, 4), (turn, 0, 12, 4)],
        "apart": [(turn, 0, 6, 6), (turn, 12, 18, 6)],
        "other sizes": [(turn, 0, 12, 6), (turn, 12, 24, 4)],
        "other angles": [(turn, 0, 12, 6), (other, 12, 24, 6)],
        "other pairs": [(turn, 0, 12, 6), (unlike, 12, 24, 6)],
    }
    results = {}
    for name, parts in cases.items():
        x = embedded(WIDTH + 2)[2:]
        for rotary, start, stop, size in parts:
            results[f"{name}, {start}"] = rotary(x[start:stop].reshape(-1, size))
    return results


def products():
    x = embedded(WIDTH)
    results = {
        dtype: plan.linear(x, floats(40, dtype=dtype), normal(40))
        for dtype in ("float32", "float16", "bfloat16")
    }
    results["positions"] = plan.lookup(floats(CONTEXT, dtype="bfloat16"), plan.position())
    results["ternary"] = plan.linear(x, ternary(40), normal(40))
    results["int8 table"] = plan.lookup(rounded(floats(TOKENS, 70)), plan.token())
    tied = floats(TOKENS)
    results["tied"] = plan.head(plan.lookup(tied, plan.token()), tied)
    return results


def experts():
    x, results = embedded(WIDTH), {}
    # With few choices among many, a few rows copy their matrices, and more multiply by all.
    for count, chosen, matrix in [(4, 2, floats), (40, 2, floats), (12, 1, ternary)]:
        _, choices = plan.top_k(plan.linear(x, floats(count)), chosen)
        up = plan.experts(x, choices, [matrix(WIDTH) for _ in range(count)], normal(count, WIDTH))
        down = plan.experts(up, choices, [floats(7) for _ in range(count)])
        results[f"{count} experts"] = down
    shared = floats(5)
    computed = plan.apply("to_int", plan.apply("sigmoid", x[:1]) * 2.9)
    return results | {"repeated": plan.experts(x, computed, [shared, floats(5), shared])}


def rounded_products():
    """Other back ends round these inputs, and so differ by a little."""
    x = embedded(WIDTH)
    return {
        "int8": plan.linear(x, rounded(floats(40), (2, 9)), normal(40)),
        "int4": plan.linear(x, four_bits(normal(40, WIDTH) / WIDTH**0.5, (3,))[0]),
    }


def rescoring():
    """A first pass that rounds nothing, so that every back end chooses the same tokens."""
    head = ops.Head(floats(700), normal(700), floats(700))
    return {"logits": Value(head, (embedded(WIDTH),), (700,))}


def scoring(*program, **settings):
    instructions = tuple(ops.Instruction(name, tuple(rest)) for name, *rest in program)
    return ops.Scoring(ops.Map(instructions), **settings)


def attentions():
    results = {}
    for heads, groups, keys, values, window in [
        (4, 2, 8, 8, None),
        (3, 1, 6, 5, 37),
        (1, 1, 8, 8, 1),
    ]:
        ports = embedded(heads, keys), embedded(groups, keys), embedded(groups, values)
        results[f"window {window}"] = plan.attention(*ports, channel=len(results), window=window)
    deeper = results["window None"]
    results["second layer"] = plan.attention(deeper, deeper, deeper, channel=len(results))
    return results


def scored_attentions():
    tables = normal(4, 45), normal(1, CONTEXT, CONTEXT)
    terms = ("multiply", 1, 4), ("subtract", 2, 3), ("add", 5, 6), ("add", 0, 7)
    cases = {
        "tables": (70, scoring(("add", 0, 1), ("multiply", 3, 2), tables=tables)),
        "terms": (None, scoring(*terms, terms=2)),
        "sinks": (None, scoring(("copy", 0), sinks=np.array([-np.inf, -1, 3, 9], "f"))),
        "no softmax": (5, scoring(("sigmoid", 0), softmax=False)),
    }
    ports = embedded(4, 10), embedded(2, 10), embedded(2, 6)
    return {
        name: Value(ops.Attention(channel, 0.3, *case), ports, (4, 6))
        for channel, (name, case) in enumerate(cases.items())
    }


def shifts():
    x, token = embedded(3, 4), plan.token()
    pair = plan.hashed({token: 36313, plan.shift(token, channel=1): 27191}, 30)
    return {
        "near and far": plan.shift(x, 1, channel=0) - plan.shift(x, 33, channel=0),
        "hashed": plan.lookup(floats(31), pair),
    }


def scans():
    def routed(state, x):
        _, choice = plan.top_k(x[:3], 1)
        mixed = plan.experts(state, choice, [floats(WIDTH) for _ in range(3)]).reshape(-1)
        return state, plan.apply("tanh", plan.linear(state, floats(WIDTH)) / 2 + mixed / 2 + x)

    first = scan(routed, WIDTH, embedded(WIDTH))
    heads = scan(lambda state, x: (state / 2 + x,) * 2, WIDTH, first, state=1).reshape(3, 8)
    return {"hybrid": plan.attention(heads, heads, heads, channel=0)}


def turns():
    return {
        "heads": Value(ops.Turn(0, first_head=5, spared=2), (embedded(3, 9),), (3, 9)),
        "whole": Value(ops.Turn(SITES - 1), (embedded(WIDTH),), (WIDTH,)),
    }


_BUILDERS = [functions, within_rows, ropes, products, experts, rounded_products, rescoring]
_BUILDERS += [attentions, scored_attentions, shifts, scans, turns]
PLANS = {build.__name__: plan.Plan(build()) for build in _BUILDERS}
