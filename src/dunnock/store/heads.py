"""A draft head: a plan that guesses for one model. It has a file of its own, or rides in a pack."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnock.checkpoints import Tensor
from dunnock.plan import Plan
from dunnock.store.checking import check_plan
from dunnock.store.container import entry_of
from dunnock.store.fields import require, tensor_of, typed, whole
from dunnock.store.matrices import Entries
from dunnock.store.plans import PlanReader, PlanWriter


@dataclass(frozen=True)
class DraftHead:
    """Its plan is given the model's hidden state, a hinted token, and the length of its match.

    It gives `logits` for its vocabulary, the next state as `features`, and two more logits as
    `rivals`: for the hint, and for all the tokens that it lacks.
    """

    plan: Plan
    context: int
    vocabulary: NDArray[np.int64]
    rows: int  # ids that the model accepts
    model: str  # the name of the model's file
    fingerprint: str  # of the model's weights

    @property
    def width(self) -> int:
        return self.plan.outputs["features"].size


def write_head(head: DraftHead, writer: PlanWriter, entries: Entries) -> dict[str, object]:
    return {
        "plan": writer.plan(head.plan),
        "context": head.context,
        "vocabulary": entries.add(entry_of(head.vocabulary.astype(np.int64))),
        "rows": head.rows,
        "model": head.model,
        "fingerprint": head.fingerprint,
    }


def read_head(record: Any, reader: PlanReader, tensors: Mapping[str, Tensor]) -> DraftHead:
    plan = reader.plan(record["plan"])
    shape = plan.outputs["logits"].shape
    head = DraftHead(
        plan,
        whole(record["context"], 2),
        tensor_of(tensors[record["vocabulary"]], [np.int64], shape).read(),
        whole(record["rows"], 1),
        typed(record["model"], str),
        typed(record["fingerprint"], str),
    )
    check_plan(plan, head.context, head.rows, [head.width + 2])
    fits = len(shape) == 1 and plan.outputs["rivals"].size == 2 and not plan.layout.states
    require(fits and not plan.rescores, "its draft head has the wrong form")
    ids = head.vocabulary
    require(((ids >= 0) & (ids < head.rows)).all(), "its draft head names a token out of range")
    return head
