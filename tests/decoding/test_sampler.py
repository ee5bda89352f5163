"""The sampler on given logits, against llama.cpp's figures, transformers and plain arithmetic."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from dunnock import _native
from dunnock.isa import chosen_isa
from support.needs import shared
from support.sampling import distribution, pipeline, row, sampler, softmax

EXAMPLE = np.log([1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16])
EACH = [
    *({name: 0.9} for name in ("top_p", "tail_free", "typical_p", "muse", "xtc")),
    *({name: 0.1} for name in ("min_p", "epsilon_cutoff", "eta_cutoff", "smoothing")),
    *({name: 2} for name in ("top_k", "top_n_sigma", "mirostat")),
    {"mirostat": 1},
]


def figures():
    return json.loads(shared("reference/sampler_vectors.json").read_text())


def as_options(case):
    method, given = case["method"], case["params"]
    match method:
        case "temperature" | "dynamic_temperature":
            heat, reach = given["temperature"], given.get("range", 0)
            ends = {"dynatemp": (heat - reach, heat + reach)}
            return {"temperature": heat} if method == "temperature" else ends
        case "penalties":
            penalties = {f"{name}_penalty": value for name, value in given.items()}
            return penalties | {"output": case["history"]}
        case "xtc":
            return {"xtc": 1, "xtc_threshold": given["threshold"]}
        case "dry":
            return {
                "dry": given["multiplier"],
                "dry_base": given["base"],
                "dry_allowed_length": given["allowed_length"],
                "dry_window": given["last_n"],
                "dry_breakers": tuple(chr(token) for (token,) in given["breakers"]),
                "prompt": case["history"],
            }
    (value,) = given.values()
    return {"typical_p" if method == "typical" else method: value}


def test_llama_cpps_figures():
    for case in figures()["cases"]:
        got = distribution(np.log(case["probs"]), **as_options(case))
        np.testing.assert_allclose(got, case["expected_by_token"], atol=1e-5, err_msg=case["id"])


def test_llama_cpps_chains():
    for chain in figures()["chains"]:
        size = chain["n_vocab"]
        logits = row([-np.inf, *np.log(np.arange(1, size))])
        for length, kept in enumerate(chain["kept_after_each"], 1):
            order = chain["order"][:length]
            chooser = sampler(size, order=order, **{name: chain["params"][name] for name in order})
            chooser.choose(logits, 0)
            alive = np.flatnonzero(chooser.candidates.row() > -np.inf)
            assert alive.tolist() == list(range(max(size - kept, 1), size)), chain["id"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_p": 0.8}, 3),
        ({"top_p": 0.75}, 2),
        ({"tail_free": 0.9}, 2),
        ({"tail_free": 0.75}, 2),
        ({"tail_free": 0.7}, 1),
        ({"eta_cutoff": 0.1}, 3),
        ({"epsilon_cutoff": 0.125}, 3),
        ({"mirostat": 1, "mirostat_tau": 1.25}, 3),
        ({"mirostat": 2, "mirostat_tau": 1.25}, 2),
    ],
)
def test_worked_truncations(options, kept):
    assert np.flatnonzero(distribution(EXAMPLE, **options)).tolist() == list(range(kept))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"smoothing": 0.3}, [0.336226, 0.291095, 0.188904, 0.091887, 0.091887]),
        ({"smoothing": 0.3, "smoothing_curve": 2}, [0.376061, 0.332862, 0.189019, 0.051029]),
        ({"dynatemp": (0.5, 1.5)}, [0.426876]),
    ],
)
def test_worked_reshapings(options, expected):
    got = distribution(EXAMPLE, **options)[: len(expected)]
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_mirostats_worked_update_and_none_for_a_forced_token():
    choosers = (sampler(5, seed=seed, mirostat=2, mirostat_tau=1.25) for seed in range(99))
    chooser = next(each for each in choosers if each.choose(row(EXAMPLE), 0) == 1)
    assert chooser.choose(row(EXAMPLE), 0, np.array([1 << 4], np.int32)) == 4
    assert chooser._stateful[0].mu == pytest.approx(2.466504, abs=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_holds_the_surprise_at_its_target(version):
    logits, surprises = row(-1.1 * np.log(np.arange(1, 3001))), []
    chooser = sampler(3000, mirostat=version, mirostat_tau=4)
    for _ in range(1500):
        token = chooser.choose(logits, 0)
        surprises.append(-math.log2(softmax(chooser.candidates.row())[token]))
    assert np.mean(surprises[200:]) == pytest.approx(4, abs=0.05)


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([5, 300, 5000]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "repetition_penalty": st.sampled_from([1.3, 0.5]),
            "no_repeat_ngram": st.sampled_from([2, 3]),
            "temperature": st.sampled_from([0.3, 2.5]),
            "top_k": st.sampled_from([1, 7, 50, 900, 9000]),
            "top_p": st.sampled_from([0.95, 0.4]),
            "min_p": st.just(0.05),
            "typical_p": st.sampled_from([0.2, 0.95]),
            "epsilon_cutoff": st.sampled_from([3e-4, 0.3]),
            "eta_cutoff": st.sampled_from([2e-3, 0.3]),
        },
    ),
)
@settings(max_examples=300)
def test_the_pipeline_equals_transformers(seed, size, options):
    random = np.random.default_rng(seed)
    logits = row(3 * random.normal(size=size))
    prompt, ban = random.integers(3, size=20).tolist(), int(logits.argmax())
    theirs = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "no_repeat_ngram": transformers.NoRepeatNGramLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
        "epsilon_cutoff": transformers.EpsilonLogitsWarper,
        "eta_cutoff": transformers.EtaLogitsWarper,
    }
    processors = [
        transformers.SuppressTokensLogitsProcessor([ban]),
        transformers.SequenceBiasLogitsProcessor({(1,): 2.5}),
        *(make(options[name]) for name, make in theirs.items() if name in options),
    ]
    scores = transformers.LogitsProcessorList(processors)(
        torch.tensor([prompt]), torch.tensor(logits).double()
    )
    got = distribution(logits[0], prompt=prompt, bans=[ban], logit_bias={1: 2.5}, **options)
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
@pytest.mark.parametrize("options", [{}, *EACH])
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


@pytest.mark.parametrize(
    "options",
    [
        *EACH,
        *(
            {name: value}
            for name in ("dry", "smoothing", "top_n_sigma")
            for value in (5e-324, 1e308)
        ),
        *({name: 10**30} for name in ("top_k", "no_repeat_ngram")),
        *({name: 0} for name in ("top_p", "typical_p", "tail_free", "muse")),
        *({name: 5e-324} for name in ("min_p", "epsilon_cutoff", "eta_cutoff")),
        *({name: 1} for name in ("min_p", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram")),
        *({"mirostat": n, "mirostat_tau": 1e308, "mirostat_eta": 1e308} for n in (1, 2)),
        *({"mirostat": n, "mirostat_tau": 0, "mirostat_eta": 1e308} for n in (1, 2)),
        {"frequency_penalty": 1e308, "presence_penalty": -1e308, "penalty_window": 10**30},
        {"dry": 1, "dry_base": 1e308, "dry_window": 10**30, "top_n_sigma": 1},
        {"dry": 1, "dry_allowed_length": 10**30},
        {"muse": 0.5, "muse_top": 10**30, "muse_ramp": 10**400},
        {"dynatemp": (0, 1e308), "dynatemp_exponent": 1e308},
        {"logit_bias": {1: 1e308, 2: -1e308}, "typical_p": 0.5, "smoothing": 1},
        {"xtc": 1, "xtc_threshold": 0},
    ],
)
@pytest.mark.filterwarnings("error")
def test_extreme_settings_and_logits_still_give_a_possible_token(options):
    rows = [
        [0] * 6,
        [3e38, -3e38, 0, 1, -3e38, 3e38],
        [1e-40, 0, -1e-40, 0, 0, 0],
        [9, 1, 2, 3, 4, 5],
    ]
    for temperature in (5e-324, 1, 1e308):
        chooser = sampler(7, prompt=[1, 1, 1, 9], temperature=temperature, explain=True, **options)
        for logits in rows * 4:
            token = chooser.choose(row([-np.inf, *logits]), 0)
            assert 1 <= token <= 6
            assert 0 < chooser.explained(token).chosen.chance <= 1


def assert_drawn_from(chances, tokens):
    counts, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[expected == 0].any()
    freedom = np.count_nonzero(expected) - 1
    # The 99.9th percentile of chi-square, by Wilson and Hilferty's approximation.
    limit = freedom * (1 - 2 / (9 * freedom) + 3.09 * math.sqrt(2 / (9 * freedom))) ** 3
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < limit


@pytest.mark.parametrize("vary", ["step", "seed", "sample"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 9}])
def test_draws_follow_their_distribution(vary, options):
    logits = np.random.default_rng(0).normal(size=12)
    scaled = logits / options.get("temperature", 1)
    scaled[np.argsort(-logits)[options.get("top_k", 12) :]] = -np.inf
    shared_part = pipeline(12, **options)
    keys = ({"seed": 0, "sample": 0, vary: n} for n in range(20000))
    one = sampler(12, **options)
    choosers = (one if vary == "step" else shared_part.sampler(**key, prompt=()) for key in keys)
    assert_drawn_from(softmax(scaled), [each.choose(row(logits), 0) for each in choosers])


@pytest.mark.parametrize("options", [{}, {"typical_p": 0.9}, {"smoothing": 0.1, "top_p": 0.97}])
def test_draws_from_many_tokens_follow_the_stated_distribution(options):
    logits = row(np.sort(np.random.default_rng(0).normal(size=300)))
    chooser = sampler(300, **options)
    tokens = [chooser.choose(logits, 0) for _ in range(30000)]
    assert_drawn_from(distribution(logits[0], **options), tokens)


def test_xtcs_coin_is_fair_and_independent_of_the_draw():
    chooser, logits = sampler(5, xtc=0.3, xtc_threshold=0.2), row(EXAMPLE)
    mixture = 0.7 * np.exp(EXAMPLE) + 0.3 * np.array([0, 1 / 2, 1 / 4, 1 / 8, 1 / 8])
    assert_drawn_from(mixture, [chooser.choose(logits, 0) for _ in range(20000)])


def test_xtc_never_removes_a_stop_token():
    assert distribution(EXAMPLE, xtc=1, stops=[1]) == pytest.approx(np.exp(EXAMPLE))
    assert distribution(EXAMPLE, xtc=1, stops=[2]) == pytest.approx([0, 0, 0.5, 0.25, 0.25])


def test_a_draw_is_the_best_of_every_tokens_keyed_noise(isa):
    def mix(state, value):  # SplitMix64
        bits = (state + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    random, chooser = np.random.default_rng(2), sampler(700, seed=5, sample=3, temperature=0.8)
    for step in range(100):
        logits = row(random.normal(size=700) - np.arange(700) / 200)
        stream = mix(mix(mix(mix(0, 5), 3), step), 0)
        uniform = np.array([(mix(stream, token) >> 11 | 1) / 2**53 for token in range(700)])
        assert chooser.choose(logits, 0) == np.argmax(logits / 0.8 - np.log(-np.log1p(-uniform)))


def test_removing_losers_does_not_change_a_draw():
    logits = row(np.random.default_rng(1).normal(size=200))
    best = set(np.argsort(-logits[0])[:60].tolist())
    whole, narrowed = sampler(200), sampler(200, top_k=60)
    pairs = [(whole.choose(logits, 0), narrowed.choose(logits, 0)) for _ in range(500)]
    assert all(first == second for first, second in pairs if first in best)
    assert 200 < sum(first in best for first, _ in pairs) < 450


@pytest.mark.parametrize("size", [47, 769, 12289, 50257])
def test_the_best_are_found_however_the_logits_lie(size):
    random = np.random.default_rng(size)
    normal = random.normal(size=size)
    rows = [
        normal,
        np.sort(normal),
        -np.sort(normal),
        np.round(normal) * np.sign(random.normal(size=size)),  # ties, and both zeros
        np.zeros(size),
        normal * 10.0 ** random.integers(-44, 37, size),
        np.where(np.arange(size) % 301 == 5, normal, -np.inf),
        np.where(np.arange(size) == size - 1, 0, np.finfo("f").min),
    ]
    candidates = _native.Candidates(chosen_isa(), size, 1.0)
    for logits in np.array(rows, np.float32):
        order = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
        for count in (1, 2, 16, 50, 256):
            assert candidates.reset(logits[None], 0)
            candidates.keep_best(count)
            np.testing.assert_array_equal(candidates.ids(), order[:count])
