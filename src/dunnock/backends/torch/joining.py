"""A pass that saves launches, which are most of what a small model's step costs on a GPU."""

from collections import defaultdict
from collections.abc import Hashable

from dunnock.plan import Plan, Value, ops


def join_ropes(plan: Plan) -> Plan:
    """Queries and keys that lie side by side in one linear's result are turned together."""
    groups: dict[Hashable, dict[Value, range]] = defaultdict(dict)
    for value in plan.values:
        if isinstance(value.op, ops.Rope):
            x, cos, sin = value.operands
            source, columns = _origin(x)
            groups[source, value.op.adjacent, x.shape[-1], cos, sin][value] = columns

    places: dict[Value, tuple[Hashable, range]] = {}
    for key, members in groups.items():
        if len(members) == 2:
            first, second = sorted(members.values(), key=lambda columns: columns.start)
            if first.stop == second.start:
                places |= dict.fromkeys(members, (key, range(first.start, second.stop)))

    joined: dict[Hashable, Value] = {}

    def rule(original: Value, value: Value) -> Value:
        if original not in places:
            return value
        (x, *angles), (key, both) = value.operands, places[original]
        source, own = _origin(x)
        heads = Value(ops.Take(both), (source,), (len(both) // x.shape[-1], x.shape[-1]))
        turned = joined.setdefault(key, Value(value.op, (heads, *angles), heads.shape))
        columns = range(own.start - both.start, own.stop - both.start)
        return Value(ops.Take(columns), (turned,), value.shape)

    return plan.rewritten(rule)


def _origin(value: Value) -> tuple[Value, range]:
    """The value of which this is a run of elements, and that run."""
    start, size = 0, value.size
    while True:
        match value.op:
            case ops.Take(indices=range(step=1) as run):
                start += run.start
            case ops.Reshape():
                pass
            case _:
                return value, range(start, start + size)
        value = value.operands[0]
