"""A model, described once: the ops, a builder, and passes over what it builds."""

from dunnock.plan.build import (
    Rotary,
    attention,
    experts,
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
