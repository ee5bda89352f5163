"""Samplers over given logits, with every stage off unless it is asked for."""

import numpy as np

from dunnock.decoding.sampler import Pipeline
from dunnock.isa import chosen_isa
from dunnock.options import Options
from dunnock.text.tokenizer import ByteTokenizer


def pipeline(size, *, bans=(), stops=(), tokenizer=None, **options):
    return Pipeline(
        chosen_isa(),
        Options(**{"temperature": 1, "top_k": 0} | options),
        tokenizer or ByteTokenizer(),
        vocabulary=size,
        bans=bans,
        bias=options.get("logit_bias", {}),
        stop_tokens=frozenset(stops),
    )


def sampler(size, *, seed=0, sample=0, prompt=(), output=(), **options):
    result = pipeline(size, **options).sampler(seed=seed, sample=sample, prompt=prompt)
    for token in output:
        result.observe(token)
    return result


def row(logits):
    return np.array([logits], np.float32)


def mask(flags):
    words = np.zeros(-(-len(flags) // 32), np.uint32)
    tokens = np.flatnonzero(flags).astype(np.uint32)
    np.bitwise_or.at(words, tokens // 32, np.uint32(1) << tokens % 32)
    return words.view(np.int32)


def softmax(logits):
    weights = np.exp(np.asarray(logits, np.float64) - np.max(logits))
    return weights / weights.sum()


def distribution(logits, **options):
    """The probability of each token in the draw."""
    chooser = sampler(len(logits), **options)
    chooser.choose(row(logits), 0)
    return softmax(chooser.candidates.row())
