"""Random models with recurrent state, built as plans."""

import dataclasses
import functools

import numpy as np

import dunnock
from dunnock import plan
from dunnock.loading.assembly import started
from dunnock.loading.identity import Found, Identity
from dunnock.loading.runtime import checked_runtime
from dunnock.plan import Value, ops, passes
from support.plans import scan

WIDTH = 300  # so that the ops within scans are shared between threads


@functools.cache
def recurrent_plan(hybrid):
    random = np.random.default_rng(0)

    def matrix(rows):
        return plan.Floats((random.normal(size=(rows, WIDTH)).astype("f") / WIDTH**0.5,))

    def rnn(state, x):
        return (plan.apply("tanh", plan.linear(state, matrix(WIDTH)) + x),) * 2

    def state_space(state, x):
        kept = plan.apply("sigmoid", x).reshape(-1, 1) * state.reshape(WIDTH, 21)
        new = kept + x.reshape(-1, 1) * x[:21]
        return Value(ops.Reduce("sum"), (new * x[21:42],), (WIDTH,)), new

    x = plan.lookup(matrix(256), plan.token()) * WIDTH**0.5
    x = scan(rnn, WIDTH, x)
    if hybrid:
        heads = (x + plan.shift(x, 1, channel=0) - plan.shift(x, 2, channel=0)).reshape(4, -1)
        add = ops.Map((ops.Instruction("add", (0, 2)), ops.Instruction("add", (4, 3))))
        scoring = ops.Scoring(add, 1, (random.normal(size=(4, 9)).astype("f"),))
        x += Value(ops.Attention(1, 0.02, None, scoring), (heads,) * 3, heads.shape).reshape(-1)
    x = plan.rms_norm(x + scan(state_space, WIDTH * 21, x, state=1), None, 1e-6)
    return passes.optimise(plan.Plan({"logits": plan.head(x, matrix(256))}))


def running(like, whole, context=2**24, backend="native", **runtime):
    """A model of that plan, with the tokenizer of `like`."""
    info = dataclasses.replace(like.info, context=context, defaults={})
    found = Found(Identity(info, like.tokenizer, 256, None), whole)
    return dunnock.Model(started(found, checked_runtime(backend, **runtime)))
