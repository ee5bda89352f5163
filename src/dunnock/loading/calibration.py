"""A model at 4 bits: calibrated on its own texts once, measured on others, and kept."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from dunnock.backends.native import NativeBackend
from dunnock.backends.protocol import Backend, Outputs, Span
from dunnock.engine import pages_for
from dunnock.isa import chosen_isa
from dunnock.loading.divergence import divergence
from dunnock.loading.identity import Found
from dunnock.loading.running import new_speaker
from dunnock.loading.runtime import Runtime
from dunnock.loading.self_sampling import Manner, Text, sampled
from dunnock.notices import Progress, logger
from dunnock.plan import Plan
from dunnock.quantise import int4
from dunnock.store import CalibrationCache, Stored

_TOKENS, _LONGEST_TEXT = 8192, 256
_HELD_OUT_TOKENS, _LONGEST_HELD_OUT = 1024, 128

_Narrower = Callable[[Plan, Backend], Plan]


def at_4_bits(found: Found, runtime: Runtime, at_8_bits: _Narrower) -> tuple[Plan, float]:
    """The plan, and its mean KL divergence from the weights as stored."""
    assert isinstance(found.body, Plan)
    manner = Manner.of(found.identity)
    cache = CalibrationCache(found.body, dataclasses.asdict(manner) | {"isa": chosen_isa().name})
    stored = cache.find()
    if stored is None or not isinstance(stored.facts.get("mean_kl"), float):
        logger.info("Calibrating for 4 bits, on text that the model writes. This is done once.")
        plan, held_out = _calibrated(found, manner, _natively(runtime), at_8_bits)
        exact, narrow = (
            new_speaker(Found(found.identity, each), _natively(runtime))
            for each in (found.body, plan)
        )
        facts = {"mean_kl": divergence(exact, narrow, held_out).mean_kl}
        del exact, narrow
        stored = cache.keep(Stored(plan, manner.context, facts), [])
    return stored.plan, stored.facts["mean_kl"]


def _natively(runtime: Runtime) -> Runtime:
    """With a back end of its own, whose memory goes when it does."""
    own = runtime.on_cpu
    threads = own.threads if isinstance(own, NativeBackend) else runtime.threads
    native = NativeBackend(threads)
    return dataclasses.replace(runtime, on_cpu=native, runner=native, device=None, cache_mb=None)


def _calibrated(
    found: Found, manner: Manner, runtime: Runtime, at_8_bits: _Narrower
) -> tuple[Plan, list[Text]]:
    """The plan, and further texts. All runs at 8 bits, which is quicker, and close enough."""
    backend = runtime.on_cpu
    assert isinstance(found.body, Plan)
    assert isinstance(backend, NativeBackend)
    wider = at_8_bits(found.body, backend)
    sample = functools.partial(sampled, new_speaker(Found(found.identity, wider), runtime), manner)
    with Progress("Writing text", _TOKENS + _HELD_OUT_TOKENS) as progress:
        held_out = sample(_HELD_OUT_TOKENS, _LONGEST_HELD_OUT, 1, progress.reach)
        texts = []
        if int4.has_work(found.body, wider):
            texts = sample(
                _TOKENS, _LONGEST_TEXT, 0, lambda n: progress.reach(_HELD_OUT_TOKENS + n)
            )
    del sample
    observe = functools.partial(_observed, backend, texts)
    return int4.narrowed(found.body, wider, observe, backend.threads), held_out


def _observed(backend: Backend, texts: list[Text], plan: Plan) -> Iterator[Outputs]:
    program, steps = backend.compile(plan), list(_steps(texts))
    pages = max(sum(len(span[2]) for span in step) for step in steps)
    cache = backend.new_cache(plan.layout, pages, max(map(len, steps)))
    with Progress("Measuring the layers' inputs", len(steps)) as progress:
        for done, step in enumerate(steps):
            progress.reach(done)
            yield backend.run(program, cache, step)


def _steps(texts: list[Text]) -> Iterator[list[Span]]:
    step: list[Span] = []
    pages = 0
    for ids, two_way in texts:
        if pages + pages_for(len(ids)) > pages_for(int4.STEP_TOKENS):
            yield step
            step, pages = [], 0
        own = list(range(pages, pages := pages + pages_for(len(ids))))
        step.append((ids, 0, own, len(ids), two_way, len(step)))
    yield step
