"""One short file per architecture: recognise it, read its settings, build its plan."""

import dataclasses
from collections.abc import Mapping

from dunnock.checkpoints import Checkpoint
from dunnock.errors import DunnockError, listed
from dunnock.families import (
    bitnet,
    gpt2,
    lecture,
    llama,
    llama2c,
    nanochat,
    nanogpt,
    qa,
    regex,
    scratch,
)
from dunnock.families.family import Description, Family
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights

__all__ = ["Description", "UnknownFamilyError", "describe", "is_known"]

# The first that recognises a checkpoint takes it, so the narrower come first.
FAMILIES: tuple[Family, ...] = (
    llama,
    gpt2,
    llama2c,
    nanochat,
    bitnet,
    nanogpt,
    regex,
    qa,
    scratch,
    lecture,
)


class UnknownFamilyError(DunnockError):
    pass


def is_known(checkpoint: Checkpoint) -> bool:
    weights = Weights(checkpoint)
    return any(family.recognises(checkpoint, weights) for family in FAMILIES)


def describe(checkpoint: Checkpoint, overrides: Mapping[str, object]) -> Description:
    settings, weights = Settings(checkpoint, overrides), Weights(checkpoint)
    family = next((each for each in FAMILIES if each.recognises(checkpoint, weights)), None)
    if family is None:
        raise _unknown(checkpoint, weights)
    description = family.describe(checkpoint, settings, weights)
    settings.finish()
    weights.finish()
    return dataclasses.replace(
        description,
        settings=settings.used,
        assumptions=tuple(settings.assumptions),
        sizes=weights.sizes,
    )


def _unknown(checkpoint: Checkpoint, weights: Weights) -> DunnockError:
    if weights.first("model.embed_tokens.weight", "embed_tokens.weight", "h.0.attn.c_attn.weight"):
        return DunnockError(
            f"{checkpoint.path} has a Hugging Face model's tensors, but no config.json that gives "
            "its model_type. Save the model with save_pretrained, and name that folder. If the "
            "architecture is your own, name its file with --code model.py."
        )
    return UnknownFamilyError(
        f"{checkpoint.path} is of no family that Dunnock knows: its tensors are "
        f"{listed(checkpoint.tensors, 4) or 'none'}. Name the file that defines the "
        "model with --code model.py. `dunnock inspect` shows what the checkpoint holds."
    )
