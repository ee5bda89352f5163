"""What a checkpoint is: its family, settings, tokenizer and defaults. No matrix is read for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.checkpoints import Checkpoint
from dunnock.families import Description, describe
from dunnock.loading.info import ModelInfo
from dunnock.loading.tokenizers import choose_tokenizer
from dunnock.text import Tokenizer
from dunnock.text.template import PROMPT, around_prompt

_START_NAMES = ("<|bos|>", "<|endoftext|>")


@dataclass(frozen=True)
class Identity:
    description: Description
    tokenizer: Tokenizer
    info: ModelInfo

    @property
    def start_token(self) -> int | None:
        by_name = map(self.tokenizer.specials.get, _START_NAMES)
        starts = (self.description.start_token, self.tokenizer.start_token, *by_name)
        return next((n for n in starts if n is not None and n < self.description.logits.size), None)


def identify(checkpoint: Checkpoint, named: object, settings: Mapping[str, object]) -> Identity:
    description = describe(checkpoint, settings)
    tokenizer, about_tokenizer = choose_tokenizer(named, checkpoint.path, description)
    info = ModelInfo(
        description.family,
        str(checkpoint.path),
        checkpoint.step,
        checkpoint.loss,
        dict(description.settings),
        sum(description.sizes.values()),
        description.context,
        _defaults(description, tokenizer),
        [*description.assumptions, *about_tokenizer],
    )
    return Identity(description, tokenizer, info)


def _defaults(description: Description, tokenizer: Tokenizer) -> dict[str, Any]:
    """The family's own, and then what the tokenizer's files say."""
    defaults = dict(description.defaults(tokenizer))
    template = around_prompt(tokenizer.added_before, tokenizer.added_after, tokenizer)
    if template != PROMPT:
        defaults.setdefault("template", template)
    if tokenizer.end_token is not None:
        defaults.setdefault("stop_tokens", (tokenizer.end_token,))
    return defaults
