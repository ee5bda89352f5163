"""A plan as text, one value to a line."""

import dataclasses
import textwrap

import numpy as np

from dunnock.dtypes import name_of
from dunnock.plan.graph import Plan
from dunnock.plan.ops import Map, Scan, Scoring
from dunnock.plan.weights import Matrix, format_name


def describe(plan: Plan) -> str:
    """A scan's body follows it, indented, and numbers its values afresh."""
    names = {value: f"v{number}" for number, value in enumerate(plan.values)}
    lines = []
    for value, name in names.items():
        operands = [names[operand] for operand in value.operands]
        if isinstance(value.op, Map):
            text = _formula(value.op, operands)
        elif isinstance(value.op, Scan):
            body = textwrap.indent(describe(value.op.body), "    ")
            text = f"scan({', '.join([*operands, f'state={value.op.state}'])})\n{body}"
        else:
            settings = [
                f"{field.name}={_setting(setting)}"
                for field in dataclasses.fields(value.op)
                if (setting := getattr(value.op, field.name)) is not None
            ]
            text = f"{type(value.op).__name__.lower()}({', '.join(operands + settings)})"
        lines.append(f"{name}{list(value.shape)} = {text}")
    lines += [f"{name} = {names[value]}" for name, value in plan.outputs.items()]
    return "\n".join(lines)


def _formula(op: Map, operands: list[str]) -> str:
    texts = list(operands)
    for function, arguments in op.program:
        texts.append(f"{function}({', '.join(texts[each] for each in arguments)})")
    return texts[-1]


def _setting(setting: object) -> str:
    if isinstance(setting, np.ndarray):
        return f"{name_of(setting.dtype)}{list(setting.shape)}"
    if isinstance(setting, Matrix):
        return f"{format_name(setting)}{list(setting.shape)}"
    if isinstance(setting, Scoring):
        terms = [f"{side}{n}" for side in ("query", "key") for n in range(setting.terms)]
        formula = _formula(setting.map, ["product", *terms, *map(_setting, setting.tables)])
        return f"softmax({formula})" if setting.softmax else formula
    if isinstance(setting, tuple):
        return f"{len(setting)} entries"
    return f"{setting:g}" if isinstance(setting, float) else str(setting)
