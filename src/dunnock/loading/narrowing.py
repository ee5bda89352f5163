"""A model at the width that was asked for."""

import dataclasses
import functools
import random

import numpy as np

from dunnock.backends.native import NativeBackend
from dunnock.backends.protocol import Backend, Outputs
from dunnock.engine import pages_for
from dunnock.loading.divergence import row_divergence
from dunnock.loading.identity import Found
from dunnock.loading.running import memory_explained
from dunnock.loading.runtime import Runtime
from dunnock.notices import notice
from dunnock.plan import Int4, Plan
from dunnock.quantise import int8

_PROBE_TOKENS = 32
_UNUSUAL_KL, _UNUSUAL_KL_AT_8_BITS = 0.25, 0.1
# Measuring 8 bits loads the weights as stored too, which a larger model's start cannot afford.
_MOST_WEIGHTS_TO_MEASURE = 16_000_000


def at_width(found: Found, runtime: Runtime) -> Found:
    if runtime.bits and not found.bits and isinstance(found.body, Plan):
        stored, found = found.body, narrowed(found, runtime, runtime.bits)
        if found.bits == 8 and found.identity.info.parameters <= _MOST_WEIGHTS_TO_MEASURE:
            _say_if_8_bits_cost_much(stored, found, runtime.on_cpu)
    if found.bits == 4:
        _say_what_is_unusual(found)
    return found


def narrowed(found: Found, runtime: Runtime, bits: int) -> Found:
    """Of a plan as stored."""
    assert isinstance(found.body, Plan)
    narrower = functools.partial(_at_8_bits, context=found.identity.info.context)
    with memory_explained(found, "Free some"):
        if bits == 8:
            plan, mean_kl = narrower(found.body, runtime.on_cpu), None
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
    if not any(isinstance(each, Int4) for each in found.body.matrices):
        notice(
            "Every matrix of this model is ternary, small or sensitive, so it is the same at 4 "
            "bits as at 8."
        )


def _say_if_8_bits_cost_much(stored: Plan, found: Found, backend: Backend) -> None:
    assert isinstance(found.body, Plan)
    ids = _random_ids(stored, found.identity.info.context)
    # A back end of its own, whose memory goes when it does.
    apart = NativeBackend(backend.threads if isinstance(backend, NativeBackend) else 1)
    exact = np.asarray(_outputs(stored, apart, ids)["logits"])
    narrow = np.asarray(_outputs(found.body, backend, ids)["logits"])
    with np.errstate(all="ignore"):
        is_sound = np.isfinite(exact.max(axis=1))  # a random id may be padding
        total = sum(map(row_divergence, exact[is_sound], narrow[is_sound]))
    if not (mean_kl := total / len(ids)) <= _UNUSUAL_KL_AT_8_BITS:
        notice(
            "8 bits cost this model far more than usual: on random tokens, the mean KL divergence "
            f"is {mean_kl:.2g} nats, where under 0.01 is usual. Use the weights as stored, or see "
            "with `dunnock check` what they cost on real text."
        )


def _at_8_bits(plan: Plan, backend: Backend, context: int) -> Plan:
    """Random ids show the head's largest columns as well as real text does."""
    ids, body = _random_ids(plan, context), int8.round_body(plan)
    probed = _outputs(int8.head_probe(body, ids), backend, list(range(len(ids))))
    return int8.round_head(body, probed)


def _random_ids(plan: Plan, context: int) -> list[int]:
    generator, rows = random.Random(0), plan.outputs["logits"].size
    return [int(generator.random() * rows) for _ in range(min(_PROBE_TOKENS, context))]


def _outputs(plan: Plan, backend: Backend, ids: list[int]) -> Outputs:
    pages = list(range(pages_for(len(ids))))
    cache = backend.new_cache(plan.layout, len(pages), 1)
    return backend.run(backend.compile(plan), cache, [(ids, 0, pages, len(ids), 0, 0)])
