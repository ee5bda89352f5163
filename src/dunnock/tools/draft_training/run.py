"""From a source to a saved head, and what that head gains."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError
from dunnock.loading import checked_runtime
from dunnock.loading.assembly import started
from dunnock.loading.draft_heads import check_has_features
from dunnock.loading.finding import find, locate_weights
from dunnock.loading.identity import Found, Identity
from dunnock.loading.narrowing import narrowed
from dunnock.loading.running import new_speaker
from dunnock.loading.runtime import Runtime
from dunnock.loading.source import Source
from dunnock.model import Model
from dunnock.notices import logger, notice
from dunnock.plan import Plan
from dunnock.plan.passes import with_features
from dunnock.store import DraftHead, open_head, save_head
from dunnock.tools.draft_training import exporting, measuring, phases, workshop
from dunnock.tools.draft_training.learning import Acceptance, Learner
from dunnock.tools.draft_training.scripts import Scripts

__all__ = ["Trained", "checked_runtime", "train_draft", "trained"]

_WRITING_SHARE = 1 / 3
_MEASURING_SHARE, _MOST_MEASURING_SECONDS = 0.1, 30
_LEAST_WEIGHTS_TO_NARROW = 16_000_000  # a smaller model gains little, and may lose much
_CONTEXT = 1024  # rows, after which a head's cache starts afresh
_SHORTEST_CONTEXT = 4


class Trained(NamedTuple):
    acceptance: Acceptance
    greedy: measuring.Gain
    sampled: measuring.Gain


def train_draft(
    source: Source, runtime: Runtime, output: Path, minutes: float, text: str | None
) -> Trained:
    found = find(source, locate_weights(source), runtime)
    measuring_seconds = min(60 * minutes * _MEASURING_SHARE, _MOST_MEASURING_SECONDS)
    scripts = Scripts(found.identity, text)
    seconds = 60 * minutes - measuring_seconds
    with trained(found, runtime, scripts, output, seconds, time.monotonic) as acceptance:
        model = Model(started(found, runtime, source.code))
        head = os.path.abspath(output)
        gains = [measuring.gain(model, head, scripts, t, measuring_seconds / 2) for t in (0, 0.8)]
    return Trained(acceptance, *gains)


@contextlib.contextmanager
def trained(
    found: Found,
    runtime: Runtime,
    scripts: Scripts,
    path: Path,
    seconds: float,
    clock: phases.Clock,
) -> Iterator[Acceptance]:
    """The head is saved before the block, and the work is kept until the block ends well."""
    identity, plan = found.identity, check_has_features(found.identity, found.body)
    assert plan.scorer is not None
    if identity.info.context < _SHORTEST_CONTEXT:
        raise DunnockError(f"A context of {identity.info.context} leaves no room for a draft.")
    _check_output(path, identity)
    name, folder = os.path.basename(identity.info.file), path.with_name(f"{path.name}.work")
    if os.path.exists(path):
        notice(f"{path} will be replaced when this run ends. To keep it, name another with -o.")
    text = scripts.pieces.digest if scripts.pieces else ""
    fresh = workshop.Ledger(identity.info.file, identity.fingerprint, text)
    try:
        with workshop.opened(folder, fresh, plan.scorer.operands[0].size) as shop:
            ledger = shop.ledger
            if spent := ledger.writing_seconds + ledger.training_seconds:
                logger.info("Resuming from %s, after %.1f minutes", folder, spent / 60)
            if ledger.steps:
                logger.info("Its text is written, so whatever time is left goes to training")
            else:
                writer = _writer(found, runtime)
                phases.write(shop, writer, scripts, seconds * _WRITING_SHARE, clock)
                del writer
            logger.info("There are %s tokens to learn from", f"{shop.corpus.length:,}")
            with _threads(runtime.threads):
                place = runtime.device.place if runtime.device else torch.device("cpu")
                began, learner = clock(), Learner(plan, shop.corpus, place)
                if ledger.steps:
                    learner.restore(shop.tensors, ledger.steps)
                left = max(seconds - ledger.writing_seconds - (clock() - began), 1e-3)
                acceptance = phases.train(shop, learner, left, clock)
            _check_output(path, identity)  # again, after so long
            save_head(Path(os.path.realpath(path)), _head(learner, identity, name))
            del learner
            yield acceptance
    except KeyboardInterrupt:
        notice(f"Stopped. The same command carries on from what is saved in {folder}.")
        raise
    except torch.OutOfMemoryError:
        raise DunnockError(
            "The device has too little memory to train a head. Free some, or drop --device."
        ) from None
    except OSError as error:
        raise DunnockError(
            f"Cannot write in {folder}: {error.strerror or error}. Put that right, and the same "
            "command carries on."
        ) from error


def _check_output(path: Path, identity: Identity) -> None:
    if not os.path.isdir(path.parent):
        raise DunnockError(f"There is no folder {path.parent}. Make it, or name another with -o.")
    if not os.path.lexists(path):
        return
    if (earlier := open_head(path)) is None:
        raise DunnockError(
            f"{path} exists and is no draft head, so it is left alone. Name another file with -o."
        )
    if earlier.fingerprint != identity.fingerprint:
        raise DunnockError(
            f"{path} is a draft head for other weights, those of {earlier.model}, so it is left "
            "alone. Delete it, or name another file with -o."
        )


def _writer(found: Found, runtime: Runtime) -> Speaker:
    """At 8 bits where that is quicker. The states are all but the same."""
    is_large = found.identity.info.parameters > _LEAST_WEIGHTS_TO_NARROW
    if is_large and not found.bits and runtime.runner.name == "native":
        found = narrowed(found, runtime, 8)
    assert isinstance(found.body, Plan)
    return new_speaker(dataclasses.replace(found, body=with_features(found.body)), runtime)


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _head(learner: Learner, identity: Identity, model: str) -> DraftHead:
    network = learner.network
    if not all(each.isfinite().all() for each in network.parameters()):
        raise DunnockError("The training diverged. Delete its folder of work, and try other text.")
    plan, vocabulary = exporting.narrowed(exporting.as_plan(network)), network.vocabulary.cpu()
    return DraftHead(plan, _CONTEXT, vocabulary.numpy(), identity.rows, model, identity.fingerprint)
