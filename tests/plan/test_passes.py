import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dunnock import plan
from dunnock.backends.native import NativeBackend
from dunnock.backends.numpy import NumpyBackend
from dunnock.plan import ops, passes
from dunnock.plan.printing import describe
from support.plans import fed, run

WIDTH = 20


def matrix(rows, columns, seed=0):
    weights = np.random.default_rng(seed).normal(size=(rows, columns)) / columns**0.5
    return plan.Floats((weights.astype(np.float32),))


def test_a_gated_mlp_becomes_one_linear_and_one_map():
    x = plan.lookup(matrix(9, 4), plan.token())
    gate, up = plan.linear(x, matrix(6, 4)), plan.linear(x, matrix(6, 4), np.ones(6, np.float32))
    gated = plan.apply("silu", gate * 1) * up * (plan.constant(2) + 1)
    optimised = passes.optimise(plan.Plan({"logits": plan.head(gated, matrix(9, 6))}))
    assert describe(optimised).splitlines() == [
        "v0[] = input(name=token)",
        "v1[4] = lookup(v0, matrix=float32[9, 4])",
        "v2[12] = linear(v1, matrix=float32[12, 4], bias=float32[12])",
        "v3[6] = take(v2, indices=range(0, 6))",
        "v4[6] = take(v2, indices=range(6, 12))",
        "v5[] = constant(array=float32[])",
        "v6[6] = multiply(multiply(silu(v3), v4), v5)",
        "v7[9] = head(v6, matrix=float32[9, 6])",
        "logits = v7",
    ]


def test_fusing_never_stores_a_matrix_twice():
    first, second, third, tied = (matrix(4, 4, seed) for seed in range(4))
    x = plan.lookup(tied, plan.token())
    x += plan.linear(x, tied) + plan.linear(x, matrix(4, 4, 9))
    for turn in range(3):
        y = plan.linear(x, first) * plan.linear(x, second, np.full(4, turn, np.float32))
        x = y + plan.linear(x, third) if turn else y
    whole = plan.Plan({"out": x})
    fused = passes.fuse_linears(whole)
    matrices = {each for value in fused.values for each in ops.matrices_of(value.op)}
    assert sorted(each.shape[0] for each in matrices) == [4, 4, 4, 8]
    np.testing.assert_array_equal(run(fused, 4), run(whole, 4))


def test_folding_computes_any_op_of_constants_but_keeps_integers():
    weights = plan.softmax(plan.constant([[0, 0], [0, np.log(3)]])).reshape(-1)[1:]
    index = plan.apply("to_int", plan.constant(1.5))
    folded = passes.fold(plan.Plan({"out": plan.lookup(matrix(2, 3), index) * weights}))
    kinds = [type(value.op).__name__ for value in folded.values]
    assert kinds == ["Constant", "Map", "Lookup", "Constant", "Map"]
    np.testing.assert_allclose(
        run(folded, 1)[0], matrix(2, 3).parts[0][1] * [0.5, 0.25, 0.75], 1e-6
    )


STEPS = {
    "add": lambda a, b, n: a + b,
    "gate": lambda a, b, n: plan.apply("tanh", a) * b,
    "scale": lambda a, b, n: a * (n % 3),
    "constant": lambda a, b, n: a - plan.apply("cos", np.arange(WIDTH) + n),
    "linear": lambda a, b, n: plan.linear(a, matrix(WIDTH, WIDTH, n)),
    "bias": lambda a, b, n: plan.linear(a, matrix(WIDTH, WIDTH, n), np.full(WIDTH, 0.1, "f")),
    "slice": lambda a, b, n: plan.linear(a, matrix(50, WIDTH, n))[n : n + WIDTH],
    "norm": lambda a, b, n: plan.rms_norm(a.reshape(4, 5), None, 1.0).reshape(-1),
    "spread": lambda a, b, n: (
        a.reshape(4, 5) * plan.apply("sigmoid", b[:4].reshape(4, 1))
    ).reshape(-1),
}


@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 4), st.integers(1, 4)), max_size=30
    )
)
def test_random_plans_mean_the_same_after_passes_and_lowering(recipe):
    values = [fed(np.random.default_rng(0).normal(size=(5, WIDTH)))] * 4
    for number, (name, first, second) in enumerate(recipe):
        values.append(STEPS[name](values[-first], values[-second], number))
    whole = plan.Plan({"early": values[len(values) // 2], "out": values[-1], "again": values[-1]})
    expected = run(whole, 5, NumpyBackend())
    optimised = passes.optimise(whole)
    np.testing.assert_allclose(run(optimised, 5, NumpyBackend()), expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(run(whole, 5), expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(run(optimised, 5), expected, rtol=1e-4, atol=1e-4)


def test_an_exposed_plan_shares_weights_and_cache_with_the_original():
    reads = []

    class Counted(np.ndarray):
        def __getitem__(self, rows):
            reads.append(rows)
            return np.asarray(self)[rows]

    table = plan.Floats((matrix(9, 4).parts[0].view(Counted),))
    x = plan.lookup(table, plan.token()).reshape(1, 4)
    whole = plan.Plan({"logits": plan.head(plan.attention(x, x, x, channel=0), table)})
    exposed = passes.expose(whole, hidden=whole.outputs["logits"].operands[0], keys=x)
    backend = NativeBackend(1)
    first, second = backend.compile(whole), backend.compile(exposed)
    assert len(reads) == 1
    cache = backend.new_cache(whole.layout, 1)
    backend.run(first, cache, [([3, 4], 0, [0], 0, 0, 0)])
    outputs = backend.run(second, cache, [([5], 2, [0], 1, 0, 0)])
    logits = backend.run(first, cache, [([3, 4, 5], 0, [0], 1, 0, 0)])["logits"]
    weights = np.asarray(table.parts[0])
    np.testing.assert_allclose(np.asarray(outputs["hidden"]) @ weights.T, logits, atol=1e-6)
    np.testing.assert_array_equal(outputs["keys"], weights[5:6])


def test_a_plan_may_be_deeper_than_pythons_stack():
    x = fed([[0.0]])
    for _ in range(3000):
        x += 1
    assert run(passes.optimise(plan.Plan({"out": x})), 1).item() == 3000


def test_the_builder_refuses_mistakes():
    x = fed(np.zeros((1, 2, 4)))
    twice = plan.attention(x, x, plan.attention(x, x, x, channel=0), channel=0)
    mistakes = [
        lambda: plan.linear(x, matrix(3, 7)),
        lambda: x.reshape(3, -1),
        lambda: plan.rms_norm(x, np.ones(8, np.float32), 0),
        lambda: plan.rotary([1, 1, 1], adjacent=True)(x),
        lambda: plan.attention(x.reshape(1, 8), x, x, channel=0),
        lambda: plan.Plan({"out": twice}).layout,
    ]
    for mistake in mistakes:
        with pytest.raises(ValueError, match=r"\w"):
            mistake()
