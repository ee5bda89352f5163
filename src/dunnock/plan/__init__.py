"""A model, described once: the ops, a builder, and passes over what it builds."""

from dunnock.plan.build import (
    Rotary,
    attention,
    head,
    layer_norm,
    linear,
    lookup,
    position,
    rms_norm,
    rotary,
    token,
)
from dunnock.plan.functions import FUNCTIONS
from dunnock.plan.graph import PAGE_POSITIONS, Channel, Layout, Plan, Value, apply, constant
from dunnock.plan.weights import Floats, Int8, Matrix

__all__ = [
    "FUNCTIONS",
    "PAGE_POSITIONS",
    "Channel",
    "Floats",
    "Int8",
    "Layout",
    "Matrix",
    "Plan",
    "Rotary",
    "Value",
    "apply",
    "attention",
    "constant",
    "head",
    "layer_norm",
    "linear",
    "lookup",
    "position",
    "rms_norm",
    "rotary",
    "token",
]
