"""A draft head, set to work for the model that it was trained for."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from dunnock.backends.native import NativeBackend
from dunnock.backends.protocol import PAGE_POSITIONS
from dunnock.decoding.drafting.drafter import Drafting
from dunnock.decoding.drafting.eagle import Head, eagle
from dunnock.engine import Guest
from dunnock.errors import DunnockError
from dunnock.loading.identity import Identity
from dunnock.loading.running import new_pools
from dunnock.plan import Plan
from dunnock.plan.passes import with_features
from dunnock.store import DraftHead

if TYPE_CHECKING:
    from dunnock.loading.drafters import Running


def packed(model: "Running") -> Drafting:
    file, head = model.identity.info.file, model.identity.draft_head
    if head is None:
        raise DunnockError(
            f'draft="head" is for a pack that holds a draft head, and {file} holds none. Name the '
            "file that `dunnock train-draft` wrote, or add it with `dunnock pack --draft`."
        )
    return hosted(model, head, f"in {file}")


def hosted(model: "Running", head: DraftHead, name: str) -> Drafting:
    """It runs on the native back end, wherever the model does."""
    plan, runner = check_head(head, name, model.identity, model.plan), model.runtime.runner
    native = runner if isinstance(runner, NativeBackend) else NativeBackend(1)
    layout = head.plan.layout
    pages, _ = pools = new_pools(layout, head.context, model.runtime.cache_mb)
    context = min(head.context, pages.limit * PAGE_POSITIONS) if pages.page_bytes else head.context
    run = functools.partial(native.run_given, native.compile(head.plan))
    guest = Guest(native, run, native.new_cache(layout, pages.limit), pools)
    model.scheduler.use(runner.compile(with_features(plan)))
    vocabulary = head.vocabulary.astype(np.intp)
    return eagle(Head(name, guest, vocabulary, head.rows, context), model.scheduler.costs)


def check_head(head: DraftHead, name: str, identity: Identity, body: object) -> Plan:
    plan = check_has_features(identity, body)
    assert plan.scorer is not None
    own = identity.fingerprint, identity.rows, plan.scorer.operands[0].size
    if (head.fingerprint, head.rows, head.width) != own:
        raise DunnockError(
            f"The draft head {name} was trained for {head.model} (weights {head.fingerprint}), and "
            f"{identity.info.file} has other weights ({identity.fingerprint}). Train one for this "
            "model with `dunnock train-draft`."
        )
    return plan


def check_has_features(identity: Identity, body: object) -> Plan:
    problem = f"A draft head reads a model's last hidden state, and {identity.info.file}"
    if not isinstance(body, Plan):
        raise DunnockError(
            f"{problem} runs on the module back end, which does not show it. Use a model that is "
            "captured; `dunnock check` says whether one is."
        )
    if body.scorer is None or body.scorer.size < identity.rows:
        raise DunnockError(f'{problem} has no one output layer to find it by. Use draft="lookup".')
    return body
