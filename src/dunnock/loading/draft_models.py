"""A model that drafts for another: its own 4-bit copy, one that is named, or one already loaded."""

import dataclasses
import functools
import itertools
import time
from typing import TYPE_CHECKING

from dunnock.backends.native import NativeBackend
from dunnock.backends.protocol import PAGE_POSITIONS, PlanBackend
from dunnock.decoding.drafting.drafter import Drafting
from dunnock.decoding.drafting.small_model import SLOTS, SmallModel, small_model
from dunnock.engine import Guest
from dunnock.errors import DunnockError, shown, suggestion
from dunnock.loading.finding import find, locate_weights
from dunnock.loading.identity import Found, Identity
from dunnock.loading.narrowing import narrowed
from dunnock.loading.reading_back import read_back
from dunnock.loading.running import memory_explained, new_pools
from dunnock.loading.source import Source
from dunnock.notices import logger, notice
from dunnock.options import DRAFTERS
from dunnock.plan import Floats, Plan
from dunnock.text.spelling import spellings

if TYPE_CHECKING:
    from dunnock.loading.drafters import Running


def named(model: "Running", name: str) -> Drafting:
    started = time.perf_counter()
    found = _own_copy(model) if name == "self" else _opened(model, name)
    assert isinstance(found.body, Plan)
    with memory_explained(found, "Free some, or drop draft"):
        drafting = _hosted(model, found.identity, found.body, model.runtime.runner)
    info, seconds = found.identity.info, time.perf_counter() - started
    width = f"at {info.bits} bits" if info.bits else "as stored"
    logger.info("Loaded %s %s, to draft, in %.2f s", info.file, width, seconds)
    return drafting


def loaded(model: "Running", other: "Running") -> Drafting:
    plan = _checked(model.identity, other.identity, other.plan)
    return _hosted(model, other.identity, plan, other.runtime.runner)


def _own_copy(model: "Running") -> Found:
    identity, runtime, plan = model.identity, model.runtime, model.plan
    purpose = 'draft="self" has a 4-bit copy guess for the weights as stored'
    advice = 'Use draft="lookup" or a smaller model'
    if plan is None or not model.is_native:
        raise DunnockError(
            f"{purpose}, and 4 bits are quicker only on the native back end. {advice}."
        )
    if bits := identity.info.bits:
        raise DunnockError(
            f"{purpose}, and this model runs at {bits} bits, where that would gain nothing. "
            f"{advice}, or run the weights as stored."
        )
    if not all(isinstance(each, Floats) for each in plan.matrices):
        raise DunnockError(f"{purpose}, and these are narrower already. {advice}.")
    return narrowed(Found(identity, read_back(plan, runtime.runner)), runtime, 4)


def _opened(model: "Running", name: str) -> Found:
    """At 8 bits where that is quicker: a guess need not be exact."""
    try:
        found = _found(model, name)
    except DunnockError as error:
        raise DunnockError(
            f"draft is {shown(name, 200)}, which is not {', '.join(DRAFTERS)}, a draft head, or a "
            f"model that loads as it is.{suggestion(name, DRAFTERS)} {error}"
        ) from error
    _checked(model.identity, found.identity, found.body)
    if found.bits or model.runtime.runner.name != "native":
        return found
    return narrowed(found, model.runtime, 8)


def _found(model: "Running", name: str) -> Found:
    """What its files lack, it borrows from the model: the tokenizer, the code, or both."""
    choice = "auto" if model.runtime.choice == "module" else model.runtime.choice
    runtime = dataclasses.replace(model.runtime, choice=choice, bits=None)
    weights = locate_weights(Source(name, None, model.code, {}, False))
    ways = list(itertools.product(dict.fromkeys((None, model.code)), (False, True)))
    while True:
        code, borrows_tokenizer = ways.pop(0)
        tokenizer = model.identity.tokenizer if borrows_tokenizer else None
        try:
            found = find(Source(name, tokenizer, code, {}, False), weights, runtime)
        except DunnockError:
            if ways:
                continue
            raise
        if borrows_tokenizer:
            notice(f"The draft model {name} is taken to share the model's tokenizer.")
        return found


def _checked(own: Identity, draft: Identity, body: object) -> Plan:
    if difference := _difference(own, draft):
        raise DunnockError(
            f"{draft.info.file} cannot draft for {own.info.file}, as their vocabularies differ: "
            f'{difference}. Use a model with the same tokenizer, or draft="lookup".'
        )
    if not isinstance(body, Plan):
        raise DunnockError(
            f"{draft.info.file} runs on the module back end, which is too slow to draft. Use a "
            "model that is captured; `dunnock check` says whether one is."
        )
    return body


def _difference(own: Identity, draft: Identity) -> str | None:
    """Rows that only pad a vocabulary do not count."""
    size, drafts_size = (min(each.rows, each.tokenizer.size) for each in (own, draft))
    if size != drafts_size:
        return f"it has {drafts_size:,} tokens, and the model {size:,}"
    ours, theirs = spellings(own.tokenizer), spellings(draft.tokenizer)
    for token in range(size):
        if ours[token] != theirs[token]:
            text, drafts_text = (shown(each.tokenizer.decode([token])) for each in (own, draft))
            return f"its token {token} is {drafts_text}, and the model's is {text}"
    return None


def _hosted(model: "Running", draft: Identity, plan: Plan, backend: PlanBackend) -> Drafting:
    """With a program and a cache of its own, so that its owner's requests never meet these."""
    name, context = draft.info.file, draft.info.context
    pages, slots = pools = new_pools(plan.layout, context, model.runtime.cache_mb)
    if slots.needed_for(SLOTS) > slots.limit:
        raise DunnockError(
            f"The draft model {name} needs {SLOTS} copies of its state, of "
            f"{slots.slot_bytes / 2**20:.3g} MB each. Raise cache_mb."
        )
    if pages.page_bytes:
        context = min(context, pages.limit * PAGE_POSITIONS)
    program, cache = backend.compile(plan), backend.new_cache(plan.layout, pages.limit, slots.limit)
    # Two sets of threads that took turns would each spin on the cores that the other needs.
    if isinstance(host := model.runtime.runner, NativeBackend) and host.can_run_for(backend):
        backend = host
    guest = Guest(
        backend, functools.partial(backend.run, program), cache, pools, rescores=plan.rescores
    )
    small = SmallModel(name, guest, draft.rows, context, draft.two_way)
    return small_model(small, model.scheduler.costs)
