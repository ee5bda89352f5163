"""What a rule is given, and the two tables that rules enter themselves in."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from dunnock.capture.recording.guards import Guards
from dunnock.capture.recording.labels import Traced, uniform
from dunnock.capture.recording.shadows import Shadows
from dunnock.capture.recording.trace import Trace
from dunnock.capture.refusal import Refusal

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""By op: `(call, *arguments)` to the labels of its result, or of each of its results."""
REWRITES: dict[str, Callable[..., Any]] = {}
"""By op: `(call, *arguments)` to its result, by simpler ops that are recorded in its place.

A rewrite returns `NotImplemented` to leave the op to its rule.
"""


class WithSink(NamedTuple):
    """Attention scores, and the constant that was joined to them."""

    scores: torch.Tensor
    sink: torch.Tensor
    is_first: bool


class Products(NamedTuple):
    """Whole numbers, each times a multiplier, and the op that has joined them, if several."""

    terms: tuple[tuple[torch.Tensor, int], ...]
    joined_by: str | None


@dataclass
class Call:
    """One op of the run, on its way through."""

    trace: Trace
    shadows: Shadows
    guards: Guards
    with_sinks: MutableMapping[torch.Tensor, WithSink]
    products: MutableMapping[torch.Tensor, Products]
    op: Any
    name: str
    result: Any = None  # for a rule, which comes after the op

    def traced(self, operand: torch.Tensor | float) -> Traced:
        if not isinstance(operand, torch.Tensor):
            return Traced(uniform(0), torch.tensor(float(operand)))
        return Traced(self.shadows.read(operand), operand)

    def refused(self, shape: torch.Size, dtype: torch.dtype, refusal: Refusal) -> torch.Tensor:
        result = torch.zeros(shape, dtype=dtype)
        self.shadows.write(result, uniform(len(shape), self.trace.mark(refusal)))
        return result

    def is_labelled(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and self.shadows.has_labels(tensor)


def _entering(table: dict[str, Any]) -> Callable[[str], Callable[[Function], Function]]:
    def for_ops(names: str) -> Callable[[Function], Function]:
        def enter(function: Function) -> Function:
            table.update(dict.fromkeys(names.split(), function))
            return function

        return enter

    return for_ops


rule = _entering(RULES)
rewrite = _entering(REWRITES)
