"""Perplexity and bits per byte on a text, and the divergence between two widths on it."""

import math
from dataclasses import dataclass

from dunnock.decoding.speaker import Speaker
from dunnock.errors import DunnockError
from dunnock.loading.divergence import Comparison
from dunnock.model import Model
from dunnock.notices import Progress
from dunnock.tools.evaluation.corpus import Corpus
from dunnock.tools.evaluation.predicting import predictions
from dunnock.tools.evaluation.tokens import Tokens
from dunnock.tools.evaluation.windows import LONGEST_RECURRENT_RUN, carries_state, windows

# Attention costs more with each position, and small models seldom learn to use more.
LONGEST_DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class Manner:
    """How a text is read. None stands for what suits the model."""

    window: int | None = None
    stride: int | None = None
    specials: bool = False

    def sizes(self, speaker: Speaker) -> tuple[int, int]:
        if self.window is None and self.stride is None and carries_state(speaker):
            window = stride = LONGEST_RECURRENT_RUN
        else:
            window = self.window or min(speaker.context, LONGEST_DEFAULT_WINDOW)
            stride = max(window // 2, 1)
        if window > speaker.context:
            raise DunnockError(
                f"--window is {window}, and the context is {speaker.context}. Give at most that."
            )
        if (stride := self.stride or stride) > window:
            raise DunnockError(
                f"--stride is {stride} and the window is {window}, so tokens would be skipped. "
                "Give at most the window."
            )
        return window, stride


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    bits_per_byte: float
    loss: float  # in nats per token
    tokens: int
    bytes: int
    window: int
    stride: int


@dataclass(frozen=True)
class Widths:
    mean_kl: float  # in nats per token
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    tokens: int
    window: int
    stride: int


def perplexity(model: Model, corpus: Corpus, manner: Manner) -> Perplexity:
    return _measure([model._speaker], corpus, manner, None)[0]


def compare_widths(reference: Model, model: Model, corpus: Corpus, manner: Manner) -> Widths:
    """KL(reference || model), at each token that `perplexity` scores."""
    comparison = Comparison()
    exact, own = _measure([reference._speaker, model._speaker], corpus, manner, comparison)
    mean_kl, agreement, tokens = comparison.result()
    sizes = tokens, own.window, own.stride
    return Widths(mean_kl, agreement, own.perplexity, exact.perplexity, *sizes)


def _measure(
    speakers: list[Speaker], corpus: Corpus, manner: Manner, comparison: Comparison | None
) -> list[Perplexity]:
    sizes = manner.sizes(speakers[0])
    tokens = Tokens(speakers[0], corpus, specials=manner.specials)
    nats, scored = [0.0] * len(speakers), 0
    with Progress("Scoring", 1) as progress:
        for blocks in predictions(speakers, windows(tokens, tokens.unscored, *sizes)):
            for index, block in enumerate(blocks):
                nats[index] -= float(block.logprobs.sum())
            if comparison:
                comparison.add(*(block.logits for block in blocks))
            scored += len(blocks[0].tokens)
            progress.reach(scored / tokens.expected)
    if not scored or tokens.bytes <= 0:
        raise DunnockError(f"{corpus.path} has nothing to score. Give a longer text.")
    return [
        Perplexity(
            math.exp(total / scored) if total / scored < 700 else math.inf,
            total / math.log(2) / tokens.bytes,
            total / scored,
            scored,
            tokens.bytes,
            *sizes,
        )
        for total in nats
    ]
