import json
import math

import numpy as np
import pytest

from dunnock import Completion, DunnockError, Timing
from dunnock.decoding.ranking import ranked
from dunnock.options import resolve


def order(texts="abc", scores=(-2, -1, -2), **options):
    completions = [
        Completion(text, [place], [], "stop", 0, score, None, Timing(0, 0))
        for place, (text, score) in enumerate(zip(texts, scores, strict=True))
    ]
    return [each.tokens[0] for each in ranked(resolve(options, {}), "Hi", completions)]


def test_by_score_with_ties_to_the_first():
    assert order(rank="score") == [1, 0, 2]


@pytest.mark.parametrize("utility", [None, "chrf-aggregate", "exact", str.__eq__])
def test_minimum_bayes_risk_ignores_the_score_and_ties_go_to_the_first(utility):
    assert order("xbaab", [0, -4, -3, -2, -1], rank="mbr", utility=utility) == [1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([1, 3, 2], [1, 2, 0]),
        ((False, True, False), [1, 0, 2]),
        ([-math.inf, 0, math.inf], [2, 1, 0]),
        ([(1, "a"), (0, "z"), (1, "b")], [2, 0, 1]),
        (np.array([[1, 2], [1, 3], [0, 9]]), [1, 0, 2]),
        (iter([np.float32(1), 3, 2.0]), [1, 2, 0]),
    ],
)
def test_a_users_keys(keys, expected):
    def rank(prompt, completions):
        assert (prompt, [each.text for each in completions]) == ("Hi", ["a", "b", "c"])
        return keys

    assert order(rank=rank) == expected


@pytest.mark.parametrize(
    ("rank", "fault"),
    [
        (lambda p, cs: None, "returned None"),
        (lambda p, cs: "abc", "returned 'abc'"),
        (lambda p, cs: {1, 2, 3}, "returned {1, 2, 3}"),
        (lambda p, cs: [1, 2], "2 keys for 3 completions"),
        (lambda p, cs: cs, "the key Completion"),
        (lambda p, cs: [1, math.nan, 2], "the key nan"),
        (lambda p, cs: [(1, math.nan)] * 3, r"the key \(1, nan\)"),
        (lambda p, cs: [1, "a", 2], "cannot be compared"),
        (lambda p, cs: cs.reverse() or [1, 2, 3], "changed the list"),
        (lambda cs: [], "takes 1 positional argument"),
    ],
)
def test_what_a_rank_function_returns_is_checked(rank, fault):
    with pytest.raises(DunnockError, match=f"In rank, <lambda> .*{fault}"):
        order(rank=rank)


def parsed(text):
    return json.loads(text)


def at_once(prompt, completions):
    return [parsed(each.text) for each in completions]


def lazily(prompt, completions):
    yield parsed(prompt)


@pytest.mark.parametrize(
    "options", [{"rank": at_once}, {"rank": lazily}, {"utility": lambda h, r: parsed(h)}]
)
def test_a_failure_shows_the_users_last_line_and_keeps_its_cause(options):
    with pytest.raises(DunnockError, match="failed with JSONDecodeError") as caught:
        order(**options)
    line = parsed.__code__.co_firstlineno + 1
    assert str(caught.value).endswith(f"{__file__}, line {line}\n    return json.loads(text)")
    assert isinstance(caught.value.__cause__, json.JSONDecodeError)


def test_a_failing_function_ends_its_own_request_and_no_other(tiny):
    options = {"samples": 3, "seed": 1, "max_tokens": 9}
    failing = tiny.submit("a", rank=lazily, **options)
    other = tiny.submit("a", rank=lambda p, cs: [0, 2, 1], **options)
    with pytest.raises(DunnockError, match="lazily"):
        failing.result()
    assert other.result().tokens == tiny.candidates("a", **options)[1].tokens
