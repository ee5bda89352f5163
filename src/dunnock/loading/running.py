"""From a described model to one that runs: the back end, the width of the weights, the cache."""

import random

from dunnock.backends.protocol import Backend
from dunnock.decoding.speaker import Speaker
from dunnock.engine import MOST_SEQUENCES, PagePool, Scheduler, SlotPool, pages_for
from dunnock.errors import DunnockError
from dunnock.isa import chosen_isa
from dunnock.loading.identity import Identity
from dunnock.plan import Layout, Plan
from dunnock.plan.passes import optimise
from dunnock.quantise import int8

BACKENDS = ("auto", "native", "numpy")

_MEGABYTE = 1 << 20
_DEFAULT_CACHE_MB = 2048
_DEFAULT_IDLE_MB = 64  # of pages that are kept only in case a prompt repeats them
_MOST_PAGES = 1 << 24
_MOST_SLOTS = 2 * MOST_SEQUENCES  # each sequence of a step, and a prompt that waits to be forked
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
        plan.causal_only,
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


def _new_scheduler(plan: Plan, backend: Backend, context: int, cache_mb: float | None) -> Scheduler:
    pages, slots = _new_pools(plan.layout, context, cache_mb)
    cache = backend.new_cache(plan.layout, pages.limit, slots.limit)
    return Scheduler(backend, backend.compile(plan), cache, pages, slots)


def _new_pools(layout: Layout, context: int, cache_mb: float | None) -> tuple[PagePool, SlotPool]:
    """Memory that either has used is never given back, so the limit is divided once."""
    page_bytes, slot_bytes = layout.page_bytes, layout.slot_bytes
    limit = int(min(_DEFAULT_CACHE_MB if cache_mb is None else cache_mb, 1 << 40) * _MEGABYTE)
    if cache_mb is not None and limit < page_bytes + slot_bytes:
        part = "the state of one sequence" if slot_bytes else "one page of this model's cache"
        raise DunnockError(
            f"cache_mb is {cache_mb:g}, but {part} takes "
            f"{(page_bytes + slot_bytes) / _MEGABYTE:.3g} MB. Raise it."
        )
    # The default is always enough for a sample of a whole context beside the prompt it came from.
    pages = idle_pages = slots = 0
    if slot_bytes:
        share = min(limit // 2, limit - page_bytes) if page_bytes else limit
        slots = min(max(share // slot_bytes, 2 if cache_mb is None else 1), _MOST_SLOTS)
    if page_bytes:
        pages = idle_pages = (limit - slots * slot_bytes) // page_bytes
        if cache_mb is None:
            pages = max(pages, 2 * pages_for(context))
            idle_pages = _DEFAULT_IDLE_MB * _MEGABYTE // page_bytes
    return PagePool(min(pages, _MOST_PAGES), page_bytes, idle_pages), SlotPool(slots, slot_bytes)
