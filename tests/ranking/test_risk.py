import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dunnock import DunnockError
from dunnock.decoding.ranking import risk
from dunnock.decoding.ranking.risk import expected_utilities

TEXTS = st.lists(st.text("abB é", max_size=9), min_size=1, max_size=7)


def grams(text, n):
    text = "".join(text.split())
    return Counter(text[i : i + n] for i in range(len(text) - n + 1))


def chrf(hypothesis, *references):
    """Against the references' mean counts."""
    ratios = []
    for n in range(1, 7):
        ours, summed = grams(hypothesis, n), sum((grams(r, n) for r in references), Counter())
        theirs = Counter({gram: count / len(references) for gram, count in summed.items()})
        if ours and theirs:
            matches = (ours & theirs).total()
            ratios.append((matches / ours.total(), matches / theirs.total()))
    precision, recall = np.mean(ratios, axis=0) if ratios else (0, 0)
    return 500 * precision * recall / (4 * precision + recall) if precision + recall else 0


def test_the_references_figures():
    expected = [(100 + 77.571) / 2, (100 + 93.259) / 2]
    assert expected_utilities(["the cat", "the cats"], "chrf") == pytest.approx(expected, abs=1e-3)


@given(TEXTS)
def test_each_utility_equals_its_definition(texts):
    texts = [*texts, texts[0]]
    pairwise = [np.mean([chrf(h, r) for r in texts]) for h in texts]
    assert expected_utilities(texts, "chrf") == pytest.approx(pairwise)
    assert expected_utilities(texts, chrf) == pytest.approx(pairwise)
    aggregate = [chrf(h, *texts) for h in texts]
    assert expected_utilities(texts, "chrf-aggregate") == pytest.approx(aggregate)
    assert expected_utilities(texts, "exact") == [texts.count(h) / len(texts) for h in texts]


def test_many_texts_are_scored_in_parts(monkeypatch):
    texts = [f"{n**3}" for n in range(11)]
    whole = expected_utilities(texts, "chrf")
    monkeypatch.setattr(risk, "_PAIRS_AT_ONCE", 40)
    assert expected_utilities(texts, "chrf") == whole


def test_the_order_of_a_sum_breaks_no_tie():
    def cyclic(hypothesis, reference):
        return [0.1, 0.2, 0.3][(int(reference) - int(hypothesis)) % 3]

    assert len(set(expected_utilities(["0", "1", "2"], cyclic))) == 1


@pytest.mark.parametrize("value", [None, "1", math.nan, math.inf, [1, 2], 1j, 10**400])
def test_a_utility_must_return_a_finite_number(value):
    with pytest.raises(DunnockError, match=r"In utility, <lambda> returned .* for 'a' and 'a'"):
        expected_utilities(["a", "b"], lambda h, r: value)


def test_a_utility_may_return_a_truth_or_a_numpy_number():
    assert expected_utilities(["a", "b"], lambda h, r: h >= r) == [0.5, 1]
    assert expected_utilities(["a", "b"], lambda h, r: np.float32(h < r)) == [0.5, 0]
