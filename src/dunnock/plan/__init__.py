"""A model, described once: the ops, a builder, and passes over what it builds.

ops.py         the ops, with `functions.py` for a map's and `weights.py` for their matrices
graph.py       values, the plan that they form, and the layout of its cache
build.py       the words in which a family describes its model
passes.py      plans from plans; `perturbing.py` is the pass for DRuGS
evaluate.py    what the ops within a row mean, in NumPy; `turning.py` does so for `Turn`
printing.py    a plan as text
"""

from dunnock.plan.build import (
    Rotary,
    attention,
    experts,
    given,
    hashed,
    head,
    layer_norm,
    linear,
    lookup,
    position,
    rms_norm,
    rotary,
    shift,
    softmax,
    token,
    top_k,
)
from dunnock.plan.functions import FUNCTIONS
from dunnock.plan.graph import PAGE_POSITIONS, Channel, Layout, Plan, Value, apply, constant
from dunnock.plan.weights import Floats, Int4, Int8, Matrix, Ternary

__all__ = [
    "FUNCTIONS",
    "PAGE_POSITIONS",
    "Channel",
    "Floats",
    "Int4",
    "Int8",
    "Layout",
    "Matrix",
    "Plan",
    "Rotary",
    "Ternary",
    "Value",
    "apply",
    "attention",
    "constant",
    "experts",
    "given",
    "hashed",
    "head",
    "layer_norm",
    "linear",
    "lookup",
    "position",
    "rms_norm",
    "rotary",
    "shift",
    "softmax",
    "token",
    "top_k",
]
