"""A model at the width that was asked for."""

import random

from dunnock.backends.protocol import Backend
from dunnock.engine import pages_for
from dunnock.loading.identity import Found
from dunnock.loading.running import memory_explained
from dunnock.loading.runtime import Runtime
from dunnock.plan import Plan
from dunnock.quantise import int8

_PROBE_TOKENS = 32


def at_width(found: Found, runtime: Runtime) -> Found:
    if not runtime.bits or found.bits or not isinstance(found.body, Plan):
        return found
    with memory_explained(found, "Free some"):
        plan = _at_8_bits(found.body, runtime.backend, found.identity.info.context)
    return Found(found.identity, plan, runtime.bits)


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
