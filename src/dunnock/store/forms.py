"""The stored form of each op: its name, and the name and kind of each of its fields.

These names are the format, so none may change, whatever becomes of the classes.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

from dunnock.plan import ops


class Kind(Enum):
    FLAG = auto()
    NUMBER = auto()
    WHOLE = auto()  # from 0 to 2**31 - 1
    LONG = auto()  # a whole number below 2**63
    TEXT = auto()
    INDICES = auto()
    ARRAY = auto()
    MATRIX = auto()
    PROGRAM = auto()
    PLAN = auto()


class Maybe(NamedTuple):
    field: "Field"


class Later(NamedTuple):
    """Added since the first version. It is left out when None, so older releases read the rest."""

    field: "Field"


class Several(NamedTuple):
    field: "Field"


class Form:
    """A dataclass, and its fields in the order that it declares them."""

    def __init__(self, build: type[Any], /, **fields: "Field") -> None:
        self.build = build
        self.fields = fields


Field = Kind | Maybe | Later | Several | Form

_MAP = Form(ops.Map, program=Kind.PROGRAM)
_VECTOR = Maybe(Kind.ARRAY)
_SCORING = Form(
    ops.Scoring,
    map=_MAP,
    terms=Kind.WHOLE,
    tables=Several(Kind.ARRAY),
    softmax=Kind.FLAG,
    sinks=_VECTOR,
)

FORMS = {
    "input": Form(ops.Input, name=Kind.TEXT),
    "given": Form(ops.Given),
    "constant": Form(ops.Constant, array=Kind.ARRAY),
    "lookup": Form(ops.Lookup, matrix=Kind.MATRIX),
    "linear": Form(ops.Linear, matrix=Kind.MATRIX, bias=_VECTOR),
    "head": Form(ops.Head, matrix=Kind.MATRIX, bias=_VECTOR, exact=Later(Kind.MATRIX)),
    "experts": Form(ops.Experts, matrices=Several(Kind.MATRIX), biases=Maybe(Kind.ARRAY)),
    "map": _MAP,
    "reduce": Form(ops.Reduce, function=Kind.TEXT),
    "matmul": Form(ops.MatMul, transposed=Kind.FLAG),
    "norm": Form(ops.Norm, centred=Kind.FLAG, epsilon=Kind.NUMBER, gain=_VECTOR, bias=_VECTOR),
    "softmax": Form(ops.Softmax),
    "top_k": Form(ops.TopK, indices=Kind.FLAG),
    "hash": Form(ops.Hash, multipliers=Several(Kind.LONG), modulus=Kind.WHOLE),
    "rope": Form(ops.Rope, adjacent=Kind.FLAG),
    "attention": Form(
        ops.Attention,
        channel=Kind.WHOLE,
        scale=Kind.NUMBER,
        window=Maybe(Kind.WHOLE),
        scoring=Maybe(_SCORING),
    ),
    "shift": Form(ops.Shift, channel=Kind.WHOLE, distance=Kind.WHOLE),
    "scan": Form(ops.Scan, body=Kind.PLAN, state=Kind.WHOLE),
    "port": Form(ops.Port, number=Kind.WHOLE),
    "reshape": Form(ops.Reshape),
    "take": Form(ops.Take, indices=Kind.INDICES),
    "concat": Form(ops.Concat),
    "pick": Form(ops.Pick),
}
NAMES = {form.build: name for name, form in FORMS.items()}
