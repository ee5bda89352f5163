"""From a described model to one that runs: its program, its cache and its scheduler."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dunnock.backends.protocol import Backend, PlanBackend
from dunnock.decoding.speaker import Speaker
from dunnock.engine import MOST_SEQUENCES, PagePool, Perturbed, Scheduler, SlotPool, pages_for
from dunnock.errors import DunnockError
from dunnock.isa import chosen_isa
from dunnock.loading.identity import Found
from dunnock.loading.runtime import Runtime
from dunnock.plan import Layout, Plan

if TYPE_CHECKING:
    from dunnock.backends.module import ModuleBackend

_MEGABYTE = 1 << 20
_DEFAULT_CACHE_MB = 2048
_DEFAULT_IDLE_MB = 64  # of pages that are kept only in case a prompt repeats them
_MOST_PAGES = 1 << 24
_MOST_SLOTS = 2 * MOST_SEQUENCES  # each sequence of a step, and a prompt that waits to be forked


def new_speaker(found: Found, runtime: Runtime) -> Speaker:
    return speaker_and_plan(found, runtime)[0]


def speaker_and_plan(found: Found, runtime: Runtime) -> tuple[Speaker, Plan | None]:
    """The plan is detached. The module back end has none."""
    identity, body, context = found.identity, found.body, found.identity.info.context
    if runtime.device and runtime.device.is_narrow and isinstance(body, Plan):
        body = dataclasses.replace(body, half_cache=True)
    with memory_explained(found, "Free some" if found.bits else "Free some, or use bits=8"):
        scheduler = new_scheduler(body, runtime.runner, context, runtime.cache_mb)
    kept = None
    if isinstance(body, Plan):
        kept = runtime.runner.detached(body)
        scheduler.rescores = body.rescores
        scheduler.compile_perturbed = functools.partial(_perturbed, kept, runtime.runner)
    speaker = Speaker(
        scheduler,
        chosen_isa(),
        identity.tokenizer,
        identity.rows,
        context,
        dict(identity.info.defaults),
        identity.start_token,
        identity.two_way,
        not isinstance(body, Plan) or body.causal_only,
    )
    return speaker, kept


def _perturbed(plan: Plan, backend: PlanBackend) -> Perturbed:
    from dunnock.plan.perturbing import perturb

    with_turns, sites = perturb(plan)
    return Perturbed(functools.partial(backend.run_noised, backend.compile(with_turns)), sites)


@contextlib.contextmanager
def memory_explained(found: Found, advice: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        file = found.identity.info.file
        raise DunnockError(f"There is not enough memory for {file}. {advice}.") from None


def new_scheduler(
    body: "Plan | ModuleBackend", backend: Backend, context: int, cache_mb: float | None = None
) -> Scheduler:
    """`backend` is what runs a plan. A module is its own back end, and its own program."""
    layout = body.layout
    pages, slots = new_pools(layout, context, cache_mb)
    runner, program = (backend, backend.compile(body)) if isinstance(body, Plan) else (body, None)
    cache = runner.new_cache(layout, pages.limit, slots.limit)
    return Scheduler(runner, program, cache, pages, slots)


def new_pools(layout: Layout, context: int, cache_mb: float | None) -> tuple[PagePool, SlotPool]:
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
