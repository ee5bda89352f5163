"""Plans at 4 bits: the plan at 8, with each matrix that gains by it and bears it narrowed again."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dunnock.dtypes import to_float32
from dunnock.notices import Progress
from dunnock.plan import Floats, Int8, Matrix, Plan, Value
from dunnock.plan.ops import Experts, Head, Linear, Lookup, matrices_of
from dunnock.plan.weights import MOST_INT4_COLUMNS
from dunnock.quantise.feedback import Rounded, rounded
from dunnock.quantise.int8 import KEPT_COLUMNS
from dunnock.quantise.moments import Moments, sections
from dunnock.quantise.probing import probe

STEP_TOKENS = 1024

Observer = Callable[[Plan], Iterable[Mapping[str, ArrayLike]]]
"""Runs a plan over the calibration texts, and gives its outputs, about `STEP_TOKENS` at a time."""

_FEWEST_WEIGHTS = 4096
_FEWEST_HEAD_ROWS = 8192  # below this, rescoring reads about as many bytes as 4 bits save
_MOST_ERROR = 0.02  # as a share of the outputs' power; plain rounding of plain weights gives 0.006
_OUTLYING_POWER = 32  # of a column of weights, over the median column's
_PASS_BYTES = 1 << 30
_TOKENS_PER_BORROWED = 32
_CHUNK_WEIGHTS = 1 << 22


@dataclass(eq=False)
class _Target:
    """A matrix to narrow."""

    source: Floats
    at_8_bits: Int8
    uses: list[Value] = field(default_factory=list)  # the products, in the plan at 8 bits

    @property
    def weights(self) -> int:
        return self.source.shape[0] * self.source.shape[1]


def has_work(stored: Plan, at_8_bits: Plan) -> bool:
    return bool(_targets(stored, at_8_bits))


def narrowed(stored: Plan, at_8_bits: Plan, observe: Observer, threads: int) -> Plan:
    """`at_8_bits` is what `int8` made of `stored`. The result does not depend on `threads`."""
    from threadpoolctl import threadpool_limits

    targets = _targets(stored, at_8_bits)
    results: dict[Matrix, Rounded] = {}
    # A matrix to a thread. BLAS's own would gain nothing on products this small, would ignore the
    # user's limit, and might change the order of a sum.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        passes = list(_in_passes(targets))
        for number, some in enumerate(passes, 1):
            part = f", part {number} of {len(passes)}" * (len(passes) > 1)
            results |= _narrow_some(some, at_8_bits, observe, pool, f"Rounding to 4 bits{part}")
    return _with_results(at_8_bits, results, {each.at_8_bits: each.source for each in targets})


def _targets(stored: Plan, at_8_bits: Plan) -> list[_Target]:
    targets: dict[Matrix, _Target] = {}
    spared = set()
    outside_scans = set(at_8_bits.values)
    for original, value in zip(stored.nested_values, at_8_bits.nested_values, strict=True):
        if not isinstance(value.op, Linear | Experts):
            continue
        for source, matrix in zip(matrices_of(original.op), matrices_of(value.op), strict=True):
            if not (isinstance(source, Floats) and isinstance(matrix, Int8)):
                continue
            target = targets.setdefault(matrix, _Target(source, matrix))
            if value not in target.uses:
                target.uses.append(value)
            rows, columns = matrix.shape
            rescorable = value in outside_scans and rows >= _FEWEST_HEAD_ROWS
            if isinstance(value.op, Head) and not rescorable:
                spared.add(matrix)
            if target.weights < _FEWEST_WEIGHTS or columns > MOST_INT4_COLUMNS:
                spared.add(matrix)
    return [target for matrix, target in targets.items() if matrix not in spared]


def _in_passes(targets: list[_Target]) -> Iterator[list[_Target]]:
    """Runs of targets whose moments, with the inputs of one step, fit the allowance."""
    some: list[_Target] = []
    inputs: set[Value] = set()
    floats = 0
    for target in targets:
        moments = sum((each.stop - each.start) ** 2 for each in sections(target.source.shape[1]))
        own = {use.operands[0] for use in target.uses}
        step = STEP_TOKENS * sum(each.size for each in inputs | own)
        if some and 4 * (floats + moments + step) > _PASS_BYTES:
            yield some
            some, inputs, floats = [], set(), 0
        some.append(target)
        inputs |= own
        floats += moments
    if some:
        yield some


def _narrow_some(
    targets: list[_Target], plan: Plan, observe: Observer, pool: Executor, description: str
) -> dict[Matrix, Rounded]:
    operands = (each for target in targets for use in target.uses for each in use.operands)
    names = {value: str(number) for number, value in enumerate(dict.fromkeys(operands))}
    kept = dict(zip(targets, pool.map(_kept_columns, targets), strict=True))
    moments = {target: Moments(target.source.shape[1], kept[target]) for target in targets}
    for outputs in observe(probe(plan, {name: value for value, name in names.items()})):
        seen = {value: np.asarray(outputs[name]) for value, name in names.items()}
        list(pool.map(_record, targets, map(moments.get, targets), [seen] * len(targets)))
        del outputs, seen  # before the next step makes as many again

    abandoned = threading.Event()

    def narrow(target: _Target) -> Rounded:
        return rounded(target.source, moments.pop(target), kept[target], abandoned)

    # The largest go first, so that the threads end together.
    targets = sorted(targets, key=lambda target: -target.weights)
    results: dict[Matrix, Rounded] = {}
    try:
        with Progress(description, sum(target.weights for target in targets)) as progress:
            done = 0
            for target, result in zip(targets, pool.map(narrow, targets), strict=True):
                results[target.at_8_bits] = result
                progress.reach(done := done + target.weights)
    finally:
        abandoned.set()
    return results


def _kept_columns(target: _Target) -> tuple[int, ...]:
    """A head's are its huge inputs. Others' are huge weights, whose errors would fill a block."""
    if any(type(use.op) is not Linear for use in target.uses):
        return target.at_8_bits.kept_columns  # experts have none, as all must be alike
    rows, columns = target.source.shape
    powers = np.zeros(columns)
    for start in range(0, rows, step := max(_CHUNK_WEIGHTS // columns, 1)):
        weights = to_float32(target.source.read(start, min(start + step, rows)))
        powers += np.einsum("ij,ij->j", weights, weights, dtype=np.float64)
    if not (powers > 0).any():
        return ()
    largest = np.argsort(-powers, kind="stable")[:KEPT_COLUMNS]
    outlying = largest[powers[largest] > _OUTLYING_POWER * np.median(powers[powers > 0])]
    return tuple(sorted(outlying.tolist()))


def _record(target: _Target, moments: Moments, seen: Mapping[Value, NDArray[np.float32]]) -> None:
    for use in target.uses:
        inputs = seen[use.operands[0]]
        if isinstance(use.op, Experts):
            own = [n for n, each in enumerate(use.op.matrices) if each is target.at_8_bits]
            chosen = np.isin(seen[use.operands[1]], own)  # [tokens, choices]
            if len(use.operands[0].shape) == 2:
                inputs = inputs.reshape(*chosen.shape, -1)[chosen]
            else:
                # These inputs are common to all, so a rare expert can learn from others' tokens.
                routed = np.asarray(chosen.any(axis=1))
                routed[_TOKENS_PER_BORROWED - 1 :: _TOKENS_PER_BORROWED] = True
                inputs = inputs[routed]
        moments.add(inputs)


def _with_results(
    plan: Plan, results: Mapping[Matrix, Rounded], sources: Mapping[Matrix, Floats]
) -> Plan:
    def bears_it(value: Value) -> bool:
        """An op's experts stand or fall together."""
        found = [results.get(matrix) for matrix in matrices_of(value.op)]
        if not found or None in found:
            return False
        error, signal = np.sum([(each.error, each.signal) for each in found if each], axis=0)
        return bool(error <= _MOST_ERROR * signal)

    def rule(_: Value, value: Value) -> Value:
        op = value.op
        if not bears_it(value):
            return value
        if isinstance(op, Experts):
            op = Experts(tuple(results[each].matrix for each in op.matrices), op.biases)
        elif isinstance(op, Head):
            op = Head(results[op.matrix].matrix, op.bias, sources[op.matrix])
        elif isinstance(op, Linear):
            op = Linear(results[op.matrix].matrix, op.bias)
        elif isinstance(op, Lookup):  # tied to the head, whose second pass holds these anyway
            op = Lookup(sources[op.matrix])
        return dataclasses.replace(value, op=op)

    return plan.rewritten(rule)
