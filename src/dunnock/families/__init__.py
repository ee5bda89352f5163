"""One short file per architecture: recognise it, read its settings, build its plan."""

import dataclasses
from collections.abc import Mapping

from dunnock.checkpoints import Checkpoint
from dunnock.errors import DunnockError, shown
from dunnock.families import gpt2, llama, llama2c
from dunnock.families.family import Description, Family
from dunnock.families.settings import Settings
from dunnock.families.weights import Weights

__all__ = ["Description", "describe"]

FAMILIES: tuple[Family, ...] = (llama, gpt2, llama2c)


def describe(checkpoint: Checkpoint, overrides: Mapping[str, object]) -> Description:
    family = next((family for family in FAMILIES if family.recognises(checkpoint)), None)
    if family is None:
        raise DunnockError(
            f"{checkpoint.path} is a model of type {shown(checkpoint.settings.get('model_type'))}, "
            "which Dunnock does not know. It runs the Hugging Face types llama, mistral, qwen2, "
            "qwen3 and gpt2, and llama2.c models."
        )
    settings, weights = Settings(checkpoint, overrides), Weights(checkpoint)
    description = family.describe(checkpoint, settings, weights)
    settings.finish()
    weights.finish()
    return dataclasses.replace(
        description,
        settings=settings.used,
        assumptions=tuple(settings.assumptions),
        parameters=weights.parameters,
    )
