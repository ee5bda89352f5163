"""A model at the width that was asked for."""

import dataclasses
import functools
import random

from dunnock.backends.protocol import Backend
from dunnock.engine import pages_for
from dunnock.loading.identity import Found
from dunnock.loading.running import memory_explained
from dunnock.loading.runtime import Runtime
from dunnock.notices import notice
from dunnock.plan import Int4, Plan
from dunnock.plan.ops import matrices_of
from dunnock.quantise import int8

_PROBE_TOKENS = 32
_UNUSUAL_KL = 0.25


def at_width(found: Found, runtime: Runtime) -> Found:
    if runtime.bits and not found.bits and isinstance(found.body, Plan):
        found = narrowed(found, runtime, runtime.bits)
    if found.bits == 4:
        _say_what_is_unusual(found)
    return found


def narrowed(found: Found, runtime: Runtime, bits: int) -> Found:
    """Of a plan as stored."""
    assert isinstance(found.body, Plan)
    narrower = functools.partial(_at_8_bits, context=found.identity.info.context)
    with memory_explained(found, "Free some"):
        if bits == 8:
            plan, mean_kl = narrower(found.body, runtime.backend), None
        else:
            from dunnock.loading.calibration import at_4_bits

            plan, mean_kl = at_4_bits(found, runtime, narrower)
    info = dataclasses.replace(found.identity.info, bits=bits, mean_kl=mean_kl)
    return Found(dataclasses.replace(found.identity, info=info), plan)


def _say_what_is_unusual(found: Found) -> None:
    assert isinstance(found.body, Plan)
    if (mean_kl := found.identity.info.mean_kl or 0) > _UNUSUAL_KL:
        notice(
            "4 bits cost this model far more than usual: on its own text, the mean KL divergence "
            f"is {mean_kl:.2g} nats, where under 0.1 is usual. Use the weights as stored, or "
            "see with `dunnock check` whether 8 bits do better."
        )
    matrices = (each for value in found.body.nested_values for each in matrices_of(value.op))
    if not any(isinstance(each, Int4) for each in matrices):
        notice(
            "Every matrix of this model is ternary, small or sensitive, so it is the same at 4 "
            "bits as at 8."
        )


def _at_8_bits(plan: Plan, backend: Backend, context: int) -> Plan:
    """Random ids show the head's largest columns as well as real text does."""
    generator = random.Random(0)
    rows = plan.outputs["logits"].size
    ids = [int(generator.random() * rows) for _ in range(min(_PROBE_TOKENS, context))]
    body = int8.round_body(plan)
    probe = int8.head_probe(body, ids)
    pages = list(range(pages_for(len(ids))))
    span = (list(range(len(ids))), 0, pages, len(ids), 0, 0)
    cache = backend.new_cache(body.layout, len(pages), 1)
    return int8.round_head(body, backend.run(backend.compile(probe), cache, [span]))
