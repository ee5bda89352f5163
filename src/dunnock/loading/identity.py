"""What a model is: its family, settings, tokenizer and defaults. No matrix is read for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dunnock.checkpoints import Checkpoint
from dunnock.families import Description
from dunnock.loading.info import ModelInfo
from dunnock.loading.tokenizers import choose_tokenizer
from dunnock.plan import Plan
from dunnock.store import DraftHead
from dunnock.text import Tokenizer
from dunnock.text.template import PROMPT, around_prompt

if TYPE_CHECKING:
    from dunnock.backends.module import ModuleBackend

_START_NAMES = ("<|bos|>", "<|endoftext|>")


@dataclass(frozen=True)
class Identity:
    info: ModelInfo
    tokenizer: Tokenizer
    rows: int
    start_token: int | None
    two_way: bool = False
    fingerprint: str = ""  # of the weights as they were stored, if there is a plan
    draft_head: DraftHead | None = None  # that a pack holds


@dataclass(frozen=True)
class Found:
    """What every kind of source becomes."""

    identity: Identity
    body: "Plan | ModuleBackend"

    @property
    def bits(self) -> int:
        """The width that a plan's weights have already been given."""
        return self.identity.info.bits


def identify(checkpoint: Checkpoint, description: Description, named: object) -> Identity:
    """Of a built-in family's checkpoint."""
    rows = description.logits.size
    tokenizer, about_tokenizer = choose_tokenizer(
        named, checkpoint.path, rows, description.tokenizers, checkpoint.extras
    )
    info = ModelInfo(
        description.family,
        str(checkpoint.path),
        checkpoint.step,
        checkpoint.loss,
        dict(description.settings),
        sum(description.sizes.values()),
        description.context,
        with_tokenizers_marks(description.defaults(tokenizer), tokenizer),
        [*description.assumptions, *about_tokenizer],
    )
    start = start_token(description.start_token, tokenizer, rows)
    return Identity(info, tokenizer, rows, start, description.two_way)


def start_token(recorded: int | None, tokenizer: Tokenizer, rows: int) -> int | None:
    starts = (recorded, tokenizer.start_token, *map(tokenizer.specials.get, _START_NAMES))
    return next((token for token in starts if token is not None and token < rows), None)


def with_tokenizers_marks(own: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """A model's own defaults, and then what the tokenizer's files say."""
    defaults = dict(own)
    template = around_prompt(tokenizer.added_before, tokenizer.added_after, tokenizer)
    if template != PROMPT:
        defaults.setdefault("template", template)
    if tokenizer.end_token is not None:
        defaults.setdefault("stop_tokens", (tokenizer.end_token,))
    return defaults
