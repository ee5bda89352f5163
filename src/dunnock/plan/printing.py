"""A plan as text, one value to a line."""

import dataclasses

import numpy as np

from dunnock.dtypes import name_of
from dunnock.plan.graph import Plan
from dunnock.plan.ops import Map
from dunnock.plan.weights import Floats, Matrix


def describe(plan: Plan) -> str:
    names = {value: f"v{number}" for number, value in enumerate(plan.values)}
    lines = []
    for value, name in names.items():
        operands = [names[operand] for operand in value.operands]
        if isinstance(value.op, Map):
            for function, arguments in value.op.program:
                operands.append(f"{function}({', '.join(operands[each] for each in arguments)})")
            text = operands[-1]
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


def _setting(setting: object) -> str:
    if isinstance(setting, Floats | np.ndarray):
        return f"{name_of(setting.dtype)}{list(setting.shape)}"
    if isinstance(setting, Matrix):
        return f"{type(setting).__name__.lower()}{list(setting.shape)}"
    if isinstance(setting, tuple):
        return f"{len(setting)} entries"
    return f"{setting:g}" if isinstance(setting, float) else str(setting)
