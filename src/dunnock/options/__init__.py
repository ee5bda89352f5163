"""The options of a request: their table, their kinds of value, and how they combine."""

from dunnock.options.kinds import (
    Bias,
    Choice,
    Flag,
    Function,
    Integer,
    Kind,
    Number,
    Pair,
    Schema,
    Several,
    Table,
    Text,
    Token,
    checked,
)
from dunnock.options.resolving import ORDER_PRESET, TRUNCATIONS, is_on, resolve
from dunnock.options.table import FIELDS, MOST_BEAMS, MOST_SAMPLES, SEEDS, Options, checked_options

__all__ = [
    "FIELDS",
    "MOST_BEAMS",
    "MOST_SAMPLES",
    "ORDER_PRESET",
    "SEEDS",
    "TRUNCATIONS",
    "Bias",
    "Choice",
    "Flag",
    "Function",
    "Integer",
    "Kind",
    "Number",
    "Options",
    "Pair",
    "Schema",
    "Several",
    "Table",
    "Text",
    "Token",
    "checked",
    "checked_options",
    "is_on",
    "resolve",
]
