"""The search for an earlier occurrence, against a plain one."""

from hypothesis import given, settings
from hypothesis import strategies as st

import dunnock
from dunnock.decoding.drafting import matching
from support.models import save_recital
from support.steps import recorded_steps


@settings(max_examples=150)
@given(st.text("ab", min_size=1, max_size=12), st.integers(1, 4), st.text("abc", max_size=8))
def test_the_longest_match_and_then_the_latest(phrase, times, ending):
    text = phrase * times + ending
    matches = [
        (length, -distance)
        for distance in range(1, len(text))
        for length in range(1, matching.LONGEST_MATCH + 1)
        if text[:-distance].endswith(text[-length:])
    ]
    length, nearness = max(matches, default=(0, 0))
    assert matching.longest_match(text) == (length, -nearness)


def test_a_short_loop_is_followed_round_and_round(tmp_path):
    model = dunnock.load(save_recital(tmp_path, list(b"abc")), "bytes")
    steps = recorded_steps(model)
    completion = model.generate("abc", max_tokens=21, draft="lookup", draft_tokens=9)
    assert completion.text == "abc" * 7
    assert steps == [[(0, 3)], [(3, 10)], [(13, 10)]]


def test_an_id_that_only_pads_the_vocabulary_is_not_guessed(tmp_path):
    model = dunnock.load(save_recital(tmp_path, list(b"abc"), vocabulary=300), "bytes", bits=4)
    options = {"max_tokens": 9, "regex": "[a-c]+", "draft": "lookup", "draft_tokens": 3}
    completion = model.generate([*b"ab", 299, *b"c"], **options)
    assert completion.text == "abc" * 3
    assert completion.timing.accepted
