"""Requests of different kinds that share their steps."""

import math

from support.models import reference_logits
from support.steps import recorded_steps


def test_a_greedy_row_with_masked_tokens_is_unaffected_by_a_sampled_one(tiny, tiny_reference):
    expected = [ord("a")]
    for _ in range(10):
        expected.append(128 + int(reference_logits(tiny_reference, expected)[-1, 128:].argmax()))
    drawn = {"seed": 0, "max_tokens": 10, "top_p": 0.9}
    alone = tiny.generate("b", **drawn)

    steps = recorded_steps(tiny)
    greedy = tiny.submit("a", temperature=0, max_tokens=10, ban_tokens=list(range(128)))
    assert tiny.generate("b", **drawn).tokens == alone.tokens
    assert greedy.result().tokens == expected[1:]
    assert math.isfinite(greedy.result().score)
    assert [len(spans) for spans in steps] == [2] * 10
