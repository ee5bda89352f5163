"""Running a hand-built plan on chosen inputs."""

import itertools

import numpy as np

from dunnock import plan
from dunnock.backends.native import NativeBackend
from dunnock.dtypes import BFLOAT16
from dunnock.plan import ops


def fed(rows):
    """A value whose row i is `rows[i]`."""
    rows = np.asarray(rows, np.float32)
    table = plan.Floats((rows.reshape(len(rows), -1),))
    return plan.lookup(table, plan.token()).reshape(*rows.shape[1:])


def run(value, count, backend=None, *, two_way=0, half_cache=False, ends=None):
    """The value for tokens 0 to `count` - 1, as one sequence, in steps that stop at `ends`."""
    backend = backend or NativeBackend(2)
    whole = value if isinstance(value, plan.Plan) else plan.Plan({"out": value}, half_cache)
    pages = list(range(-(-count // plan.PAGE_POSITIONS)))[::-1]
    cache = backend.new_cache(whole.layout, len(pages), 1)
    program, steps = backend.compile(whole), []
    for start, end in itertools.pairwise([0, *(ends or [count])]):
        span = (list(range(start, end)), start, pages, end - start, two_way, 0)
        steps.append(np.array(backend.run(program, cache, [span])["out"]))
    return np.concatenate(steps).reshape(count, *whole.outputs["out"].shape)


def stored_as(dtype, array):
    """The array in a weight format, and the float64 values that it then holds."""
    array = np.asarray(array, np.float32)
    if dtype == "bfloat16":
        bits = array.view(np.uint32) >> 16
        return bits.astype(np.uint16).view(BFLOAT16), (bits << 16).view(np.float32).astype(float)
    return array.astype(dtype), array.astype(dtype).astype(float)


def scan(step, size, *operands, state=0):
    """`step(state, *operands)` gives the result and the next state, which has `size` floats."""
    shapes = [(size,), *(each.shape for each in operands)]
    result, new = step(*(plan.Value(ops.Port(n), (), shape) for n, shape in enumerate(shapes)))
    body = plan.Plan({"result": result, "state": new.reshape(-1)})
    return plan.Value(ops.Scan(body, state), operands, result.shape)
