"""Draft models that are partly right, and what a draft leaves behind."""

import shutil

import numpy as np

from support.models import edit_tensors


def save_blurred(source, folder, noise):
    """A copy of a model, with each weight off by about that share."""
    random = np.random.default_rng(0)

    def blur(tensors):
        for tensor in tensors.values():
            tensor *= 1 + noise * random.normal(size=tensor.shape)

    edit_tensors(shutil.copytree(source, folder, dirs_exist_ok=True), blur)
    return folder


def guest_of(model, draft):
    return model._speaker.drafters(draft).drafter.args[0].guest


def counts(completions):
    """Tokens drafted, and accepted."""
    return np.sum([(each.timing.drafted, each.timing.accepted) for each in completions], axis=0)


def assert_nothing_is_held(model, draft):
    scheduler = model._speaker.scheduler
    for owner in [scheduler] if draft == "lookup" else [scheduler, guest_of(model, draft)]:
        assert owner.pool.in_use == owner.slots.in_use == 0
