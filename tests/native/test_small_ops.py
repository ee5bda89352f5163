"""Broadcasting, reductions, small products and moves within a row, against plain NumPy."""

import itertools

import numpy as np
import pytest

from dunnock import plan
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import Value, ops, passes
from support.plans import fed, run


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def check(value, expected, tolerance=0):
    for backend in (None, NumpyBackend()):
        got = run(value, len(expected), backend)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(3, 2, 5, 2, 7, 3), (3, 40, 16), (2, 3, 600)])
def test_every_way_to_broadcast(isa, shape):
    x = normal(2, *shape)
    for kept in itertools.product([0, 1], repeat=len(shape)):
        y = normal(2, *np.where(kept, shape, 1), seed=1)
        check(fed(x) - fed(y), x - y)


def test_a_long_map_keeps_each_result_until_its_last_use(isa):
    x = normal(2, 700)
    random, program, values = np.random.default_rng(0), [], [x, 2 * x]
    for _ in range(100):
        name, arguments = random.choice(["add", "subtract"]), random.integers(len(values), size=2)
        arguments[0] = max(len(values) - 1 - arguments[0] % 3, 0)
        program.append(ops.Instruction(name, tuple(arguments.tolist())))
        values.append(getattr(np, name)(*(values[each] for each in arguments)))
    check(Value(ops.Map(tuple(program)), (fed(x), fed(2 * x)), (700,)), values[-1])


@pytest.mark.parametrize("shape", [(1,), (531,), (37, 3), (2, 17, 16), (19, 70)])
def test_reductions_softmax_and_norms_over_short_axes(isa, shape):
    x = normal(4, *shape)
    x[1].flat[-1], x[2].flat[0] = np.nan, -np.inf
    wide = x.astype(float)
    for name in ("sum", "max", "min"):
        check(Value(ops.Reduce(name), (fed(x),), shape[:-1]), getattr(wide, name)(axis=-1), 1e-5)
    with np.errstate(invalid="ignore"):
        check(plan.softmax(fed(x)), np.exp(wide) / np.exp(wide).sum(-1, keepdims=True), 1e-6)
        centred = wide - wide.mean(-1, keepdims=True)
        expected = centred / np.sqrt(wide.var(-1, keepdims=True) + 0.1)
    check(plan.layer_norm(fed(x), None, None, 0.1), expected, 1e-5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [(1, 2, 64, 16), (1, 2, 16, 64), (3, 5, 7, 3), (2, 37, 9, 1), (2, 3, 1, 21), (2, 1, 33, 150)],
)
def test_matmul(isa, transposed, batch, m, k, n):
    a, b = normal(2, batch, m, k), normal(2, batch, k, n, seed=1)
    right = fed(b.swapaxes(2, 3) if transposed else b)
    value = Value(ops.MatMul(transposed), (fed(a), right), (batch, m, n))
    check(value, np.einsum("rbmk,rbkn->rbmn", a, b, dtype=float), 1e-5)


def test_takes_of_runs_transposes_and_repeats(isa):
    x, numbers = normal(2, 600), np.arange(600).reshape(20, 30)
    patterns = [numbers.T, numbers[::-1], numbers[:, ::-1], numbers[3].repeat(11), numbers[2:4]]
    for indices in patterns:
        value = Value(ops.Take(tuple(indices.ravel().tolist())), (fed(x),), indices.shape)
        check(value, x[:, indices])
        check(passes.fold(plan.Plan({"out": value})), x[:, indices])


def test_concat():
    x, y = normal(3, 2, 9), normal(3, 1)
    value = Value(ops.Concat(), (fed(x), plan.constant([5, 6]), fed(y)), (3, 7))
    check(value, np.hstack([x.reshape(3, -1), [[5, 6]] * 3, y]).reshape(3, 3, 7))


def test_pick_and_its_bounds():
    x = normal(2, 2, 3)

    def picked(indices):
        return Value(ops.Pick(), (fed(x), plan.apply("to_int", fed(indices))), (2,))

    check(picked([[5, 0], [1, 1]]), np.array([x[0].flat[[5, 0]], x[1].flat[[1, 1]]]))
    for bad, backend in itertools.product([-1, 6, np.nan, 1e20], [None, NumpyBackend()]):
        with pytest.raises(ValueError, match="outside"):
            run(picked([[0, 0], [0, bad]]), 2, backend)


def test_shifts_of_one_value_share_a_channel():
    x = normal(40, 19)
    source = fed(x)
    value = plan.shift(source, 1, channel=0) - plan.shift(source, 33, channel=0)
    padded = np.pad(x, [(33, 0), (0, 0)])
    check(value, padded[32:72] - padded[:40])
    with pytest.raises(ValueError, match="channels"):
        run(value + plan.shift(source * 2, channel=0), 1)


def test_plans_whose_shapes_lie_are_refused():
    x = fed(normal(1, 6))
    for value in [
        Value(ops.Take(range(4, 8)), (x,), (4,)),
        Value(ops.Reshape(), (x,), (7,)),
        Value(ops.Concat(), (x, x), (11,)),
        Value(ops.Map((ops.Instruction("copy", (0,)),)), (x,), (8,)),
        Value(ops.Port(0), (), (6,)),
    ]:
        with pytest.raises(ValueError, match=r"\w"):
            run(value, 1)
