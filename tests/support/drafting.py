"""Draft models and heads that are partly right, and what a draft leaves behind."""

import itertools
import re
import shutil

import numpy as np

from dunnock.loading.finding import find, locate_weights
from dunnock.loading.runtime import checked_runtime
from dunnock.loading.source import checked_source
from support.models import edit_tensors, save_random


def save_blurred(source, folder, noise):
    """A copy of a model, with each weight off by about that share."""
    random = np.random.default_rng(0)

    def blur(tensors):
        for tensor in tensors.values():
            tensor *= 1 + noise * random.normal(size=tensor.shape)

    edit_tensors(shutil.copytree(source, folder, dirs_exist_ok=True), blur)
    return folder


def save_predictable(folder):
    """A random model that is sure of itself, and heeds the last token more than the others."""

    def simplify(tensors):
        for name, tensor in tensors.items():
            tensor *= 3 if "lm_head" in name else 0.02 if re.search("o_proj|down", name) else 1

    save_random(folder)
    edit_tensors(folder, simplify)
    return folder


def found_in(folder, **settings):
    source = checked_source(folder, "bytes", None, settings, False)
    return find(source, locate_weights(source), checked_runtime("native", threads=1))


def train_head(found, path, ticks, text=None):
    """Its clock ticks when it is read, so the run does not depend on the machine's speed."""
    from dunnock.tools.draft_training import run, scripts

    runtime, clock = checked_runtime("native", threads=1), itertools.count().__next__
    texts = scripts.Scripts(found.identity, text)
    with run.trained(found, runtime, texts, path, ticks, clock) as acceptance:
        return acceptance


def guest_of(model, draft):
    return model._speaker.drafters(draft).drafter.args[0].guest


def counts(completions):
    """Tokens drafted, and accepted."""
    return np.sum([(each.timing.drafted, each.timing.accepted) for each in completions], axis=0)


def assert_nothing_is_held(model, draft):
    scheduler = model._speaker.scheduler
    for owner in [scheduler] if draft == "lookup" else [scheduler, guest_of(model, draft)]:
        assert owner.pool.in_use == owner.slots.in_use == 0
