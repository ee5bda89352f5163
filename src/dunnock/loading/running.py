"""From a described model to one that runs: the back end, the width of the weights, the cache."""

import random

import numpy as np

from dunnock.backends.protocol import Backend
from dunnock.decoding.speaker import Speaker
from dunnock.engine import PagePool, Scheduler, pages_for
from dunnock.errors import DunnockError
from dunnock.isa import chosen_isa
from dunnock.loading.identity import Identity
from dunnock.plan import Plan
from dunnock.plan.passes import optimise
from dunnock.quantise import int8

BACKENDS = ("auto", "native", "numpy")

_MEGABYTE = 1 << 20
_DEFAULT_CACHE_MB = 2048
_DEFAULT_IDLE_MB = 64  # of pages that are kept only in case a prompt repeats them
_MOST_PAGES = 1 << 24
_PROBE_TOKENS = 32


def new_backend(name: str, threads: int | None) -> Backend:
    if name == "numpy":
        if threads is not None:
            raise DunnockError("threads applies to the native back end only. Drop one of the two.")
        from dunnock.backends.numpy import NumpyBackend

        return NumpyBackend()
    from dunnock.backends.native import NativeBackend

    return NativeBackend(threads)


def new_speaker(
    identity: Identity, backend: Backend, *, bits: int | None, cache_mb: float | None
) -> Speaker:
    description = identity.description
    plan = optimise(Plan({"logits": description.logits}))
    try:
        if bits:
            plan = _at_8_bits(plan, backend, description.context)
        scheduler = _new_scheduler(plan, backend, description.context, cache_mb)
    except MemoryError:
        advice = "Free some" if bits else "Free some, or use bits=8"
        raise DunnockError(
            f"There is not enough memory for {identity.info.file}. {advice}."
        ) from None
    return Speaker(
        scheduler,
        chosen_isa(),
        identity.tokenizer,
        description.logits.size,
        description.context,
        dict(identity.info.defaults),
        identity.start_token,
        description.two_way,
    )


def _at_8_bits(plan: Plan, backend: Backend, context: int) -> Plan:
    """Random ids show the head's largest columns as well as real text does."""
    generator = random.Random(0)
    rows = plan.outputs["logits"].size
    ids = [int(generator.random() * rows) for _ in range(min(_PROBE_TOKENS, context))]
    body = int8.round_body(plan)
    probe = int8.head_probe(body, ids)
    pages = list(range(pages_for(len(ids))))
    span = (list(range(len(ids))), 0, pages, len(ids), 0)
    outputs = backend.run(
        backend.compile(probe), backend.new_cache(body.layout, len(pages)), [span]
    )
    return int8.round_head(body, np.asarray(outputs["head_input"]))


def _new_scheduler(plan: Plan, backend: Backend, context: int, cache_mb: float | None) -> Scheduler:
    page_bytes = max(plan.layout.page_bytes, 1)
    if cache_mb is None:
        # Always enough for a sample of a whole context beside the prompt that it was forked from.
        pages = max(_DEFAULT_CACHE_MB * _MEGABYTE // page_bytes, 2 * pages_for(context))
        idle_pages = _DEFAULT_IDLE_MB * _MEGABYTE // page_bytes
    else:
        pages = idle_pages = int(min(cache_mb * _MEGABYTE / page_bytes, _MOST_PAGES))
        if not pages:
            raise DunnockError(
                f"cache_mb is {cache_mb:g}, but one page of this model's cache takes "
                f"{page_bytes / _MEGABYTE:.3g} MB. Raise it."
            )
    pages = min(pages, _MOST_PAGES)
    cache = backend.new_cache(plan.layout, pages)
    return Scheduler(backend, backend.compile(plan), cache, PagePool(pages, page_bytes, idle_pages))
