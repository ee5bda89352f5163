"""The sampler on given logits, against llama.cpp's figures, transformers and plain arithmetic."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dunnock import _native
from dunnock.decoding.sampler import Sampler
from dunnock.isa import chosen_isa
from dunnock.options import Options
from support.needs import shared


def sampler(size, *, seed=0, sample=0, prompt=(), bans=(), **options):
    plain = Options(**{"temperature": 1, "top_k": 0} | options)
    return Sampler(
        chosen_isa(), plain, seed=seed, sample=sample, prompt=prompt, bans=bans, vocabulary=size
    )


def row(logits):
    return np.array([logits], np.float32)


def distribution(logits, **options):
    """The probability of each token in the draw."""
    chooser = sampler(len(logits), **options)
    chooser.choose(row(logits), 0)
    candidates = chooser.candidates
    scaled = torch.tensor(candidates.logits()).double() / candidates.temperature
    result = np.zeros(len(logits))
    result[candidates.ids()] = scaled.softmax(0)
    return result


def test_llama_cpps_figures():
    cases = json.loads(shared("reference/sampler_vectors.json").read_text())["cases"]
    checked = 0
    for case in cases:
        method, settings = case["method"], case["params"]
        if method == "penalties" and not (settings["frequency"] or settings["presence"]):
            options = {"repetition_penalty": settings["repetition"], "prompt": case["history"]}
        elif method in ("temperature", "top_k", "top_p", "min_p") and settings.get("p", 0) <= 1:
            (options,) = ({method: value} for value in settings.values())
        else:
            continue
        got = distribution(np.log(case["probs"]), **options)
        np.testing.assert_allclose(got, case["expected_by_token"], atol=1e-5, err_msg=case["id"])
        checked += 1
    assert checked >= 20


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([5, 300, 5000]),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 7, 50, 9000]),
    top_p=st.sampled_from([1.0, 0.95, 0.4]),
    min_p=st.sampled_from([0.0, 0.05]),
    penalty=st.sampled_from([1.0, 1.3, 0.5]),
)
def test_the_pipeline_equals_transformers(seed, size, temperature, top_k, top_p, min_p, penalty):
    random = np.random.default_rng(seed)
    logits = row(3 * random.normal(size=size))
    prompt, ban = random.integers(size, size=size // 2).tolist(), int(logits.argmax())
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.SuppressTokensLogitsProcessor([ban]),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or size),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(processors)(
        torch.tensor([prompt]), torch.tensor(logits).double()
    )
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    got = distribution(logits[0], prompt=prompt, bans=[ban], repetition_penalty=penalty, **options)
    np.testing.assert_allclose(got, scores[0].softmax(0), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_p": 0}, 1),
        ({"top_p": 0.7}, 2),
        ({"top_p": 0.8}, 2),
        ({"top_p": 1}, 4),
        ({"top_p": 0.8, "top_k": 1}, 1),
        ({"min_p": 1}, 1),
    ],
)
def test_truncation_always_leaves_a_token(options, kept):
    got = distribution(np.log([0.5, 0.3, 0.15, 0.05]), **options)
    assert np.flatnonzero(got).tolist() == list(range(kept))


@pytest.mark.parametrize("temperature", [0, 1e-4, 1e-40, 5e-324])
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 2}])
def test_a_tiny_temperature_is_greedy(temperature, options):
    chooser = sampler(4, temperature=temperature, **options)
    assert {chooser.choose(row([10, 30, 20, -np.inf]), 0) for _ in range(50)} == {1}


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_extreme_penalty_stays_finite(penalty):
    chooser = sampler(3, prompt=[0, 1], repetition_penalty=penalty, top_p=0.5, temperature=0.01)
    assert chooser.choose(row([1, -1, 9]), 0) == (0 if penalty < 1 else 2)


def test_top_k_keeps_exactly_k_with_the_lower_id_first(isa):
    @given(
        st.lists(st.sampled_from([-np.inf, -2, -0.0, 0, 1, 1.5]), max_size=400), st.integers(1, 60)
    )
    def check(values, k):
        values = [*values, -3]
        candidates = _native.Candidates(_native.Isa(isa), len(values), 1.0)
        candidates.reset(row(values), 0)
        candidates.keep_best(k)
        ranked = sorted(range(len(values)), key=lambda token: -values[token])
        assert candidates.ids().tolist() == [each for each in ranked[:k] if values[each] > -np.inf]

    check()


@pytest.mark.parametrize("vary", ["step", "seed", "sample"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 9}])
def test_draws_follow_their_distribution(vary, options):
    logits, draws = np.random.default_rng(0).normal(size=12), 20000
    expected = np.exp(logits / options.get("temperature", 1))
    expected[np.argsort(-logits)[options.get("top_k", 12) :]] = 0
    expected *= draws / expected.sum()
    one = sampler(12, **options)
    choosers = (
        one if vary == "step" else sampler(12, **{vary: n}, **options) for n in range(draws)
    )
    counts = np.bincount([each.choose(row(logits), 0) for each in choosers], minlength=12)
    assert not counts[expected == 0].any()
    # The 99.9th percentile of chi-square with 11 degrees of freedom.
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < 31.3


def test_removing_losers_does_not_change_a_draw():
    logits = row(np.random.default_rng(1).normal(size=200))
    best = set(np.argsort(-logits[0])[:60].tolist())
    whole, narrowed = sampler(200), sampler(200, top_k=60)
    pairs = [(whole.choose(logits, 0), narrowed.choose(logits, 0)) for _ in range(500)]
    assert all(first == second for first, second in pairs if first in best)
    assert 200 < sum(first in best for first, _ in pairs) < 450
