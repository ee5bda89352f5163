"""The fast stages against the formulas, written out over the whole vocabulary in float64."""

import collections
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dunnock import _native
from support.sampling import distribution, mask, row, sampler, softmax

SLACK = 1e-6


class Plain:
    """Each stage takes the logits and returns new ones. Every sort is full, every search naive."""

    def __init__(self, options, prompt):
        self.options, self.prompt, self.output = options, list(prompt), []
        self.mu = 2 * options.get("mirostat_tau", 5)
        self.steers = False
        self.is_close = False  # whether float32 could rightly decide some boundary the other way

    def near(self, values, bar, margin=3e-7):
        distances = np.abs(np.asarray(values) - bar)
        self.is_close |= bool((distances < margin).any())

    @staticmethod
    def ranked(logits):
        return np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]

    @staticmethod
    def entropy(logits):
        p = softmax(logits)
        return -(p[p > 0] * np.log(p[p > 0])).sum()

    def first(self, logits, count):
        kept = self.ranked(logits)[:count]
        return np.where(np.isin(np.arange(len(logits)), kept), logits, -np.inf)

    def at_least(self, logits, bar):
        self.near(logits[logits < logits.max()], bar, 1e-5)
        return np.where(logits >= min(bar, logits.max()), logits, -np.inf)

    def as_likely_as(self, logits, chance):
        return self.at_least(logits, math.log(chance) + np.logaddexp.reduce(logits) - SLACK)

    def logit_bias(self, logits):
        for token, amount in self.options["logit_bias"].items():
            logits[token] += amount
        return logits

    def penalties(self, logits):
        options, window = self.options, self.options["penalty_window"]
        for token in set((self.prompt + self.output)[-window:]):
            logits[token] *= options["repetition_penalty"] ** (-1 if logits[token] > 0 else 1)
        for token, count in collections.Counter(self.output[-window:]).items():
            logits[token] -= count * options["frequency_penalty"] + options["presence_penalty"]
        return logits

    def dry(self, logits):
        options = self.options
        text = (self.prompt + self.output)[-options["dry_window"] :]
        breakers = {ord(each) for each in options["dry_breakers"]}
        for token, length in longest_matches(text).items():
            length = min([length] + [n for n, each in enumerate(text[::-1]) if each in breakers])
            if (excess := length - options["dry_allowed_length"]) >= 0 and token not in breakers:
                logits[token] -= options["dry"] * options["dry_base"] ** excess
        return logits

    def no_repeat_ngram(self, logits):
        text, n, banned = self.prompt + self.output, self.options["no_repeat_ngram"], logits.copy()
        for start in range(len(text) - n + 1):
            if text[start : start + n - 1] == text[len(text) - n + 1 :]:
                banned[text[start + n - 1]] = -np.inf
        return banned if np.isfinite(banned).any() else logits

    def processors(self, logits):
        return nudge(self.prompt + self.output, logits)

    def top_n_sigma(self, logits):
        reach = self.options["top_n_sigma"] * logits[np.isfinite(logits)].std()
        return self.at_least(logits, logits.max() - reach)

    def temperature(self, logits):
        if "dynatemp" not in self.options:
            return logits / self.options["temperature"]
        if (alive := np.isfinite(logits).sum()) == 1:
            return logits
        low, high = self.options["dynatemp"]
        share = (self.entropy(logits) / math.log(alive)) ** self.options["dynatemp_exponent"]
        return logits / (low + (high - low) * share)

    def muse(self, logits):
        options = self.options
        progress = min(len(self.output) / options["muse_ramp"], 1) if options["muse_ramp"] else 1
        factor = options["muse_start"] * (1 - progress) + options["muse"] * progress
        best = self.ranked(logits)[: options["muse_top"]]
        logits[best] -= (1 - factor) * np.abs(logits[best])
        return logits

    def smoothing(self, logits):
        alive, curve = np.isfinite(logits), self.options["smoothing_curve"]
        gaps = logits.max() - logits[alive]
        drops = self.options["smoothing"] * gaps**2 * ((3 - curve) / 2 + gaps * (curve - 1) / 2)
        logits[alive] = logits.max() - drops
        return logits

    def top_k(self, logits):
        return self.first(logits, self.options["top_k"])

    def tail_free(self, logits):
        p = softmax(logits)[self.ranked(logits)]
        if len(p) <= 3:
            return logits
        bends = np.abs(np.diff(p, 2))
        sums = (bends / bends.sum() if bends.sum() > 1e-6 else bends * 0 + 1 / len(bends)).cumsum()
        self.near(sums, self.options["tail_free"] + SLACK)
        return self.first(logits, max((sums <= self.options["tail_free"] + SLACK).sum(), 1))

    def top_p(self, logits):
        sums = softmax(logits)[self.ranked(logits)].cumsum()
        self.near(sums, self.options["top_p"] - SLACK)
        return self.first(logits, (sums < self.options["top_p"] - SLACK).sum() + 1)

    def min_p(self, logits):
        return self.at_least(logits, logits.max() + math.log(self.options["min_p"]) - SLACK)

    def typical_p(self, logits):
        distances = np.abs(np.logaddexp.reduce(logits) - logits - self.entropy(logits))
        order = np.argsort(distances)
        sums = softmax(logits)[order].cumsum()
        last = order[(sums < self.options["typical_p"] - SLACK).sum()]
        self.near(sums, self.options["typical_p"] - SLACK)
        self.near(distances[logits != logits[last]], distances[last], 1e-5)
        return np.where(distances <= distances[last], logits, -np.inf)

    def epsilon_cutoff(self, logits):
        return self.as_likely_as(logits, self.options["epsilon_cutoff"])

    def eta_cutoff(self, logits):
        eta = self.options["eta_cutoff"]
        return self.as_likely_as(logits, min(eta, eta**0.5 * math.exp(-self.entropy(logits))))

    def xtc(self, logits):
        top_choices = (softmax(logits) >= self.options["xtc_threshold"] * (1 - SLACK)).sum()
        logits[self.ranked(logits)[: max(top_choices - 1, 0)]] = -np.inf
        return logits

    def mirostat(self, logits):
        ranked = self.ranked(logits)
        self.steers = len(ranked) > 1
        if not self.steers:
            return logits
        if self.options["mirostat"] == 2:
            bits = (np.logaddexp.reduce(logits) - logits) / math.log(2)
            self.near(bits, self.mu, 1e-5)
            return self.first(logits, max((bits <= self.mu).sum(), 1))
        drops = -np.diff(logits[ranked[:100]])
        steps = np.array([math.log((i + 1) / i) for i in range(1, len(drops) + 1)])
        if (s := steps @ drops / (steps @ steps)) == 0:
            return logits
        with np.errstate(over="ignore"):
            k = min(((s - 1) * 2**self.mu / (1 - len(logits) ** (1 - s))) ** (1 / s), 1e9)
        self.near(np.arange(2, len(ranked) + 1), k, 1e-5 * k)
        return self.first(logits, max(int(k), 1))

    def observe(self, token, logits):
        self.output.append(token)
        if self.steers:
            error = -math.log2(softmax(logits)[token]) - self.options["mirostat_tau"]
            self.mu -= self.options["mirostat_eta"] * error


def longest_matches(text):
    longest = {}
    for j, token in enumerate(text):
        length = 0
        while length < j and text[j - 1 - length] == text[-1 - length]:
            length += 1
        longest[token] = max(length, longest.get(token, 0))
    return longest


def nudge(ids, logits):
    logits[ids[-1]] += 0.7131
    logits[len(ids) % len(logits)] *= 0.5173
    return logits


# Amounts are odd numbers, so that different tokens meet only if they are treated alike.
SETTINGS = {
    "logit_bias": {"logit_bias": [{0: 1.317, 3: -2.113}, {1: 5.719}]},
    "penalties": {
        "repetition_penalty": [1.313, 0.771],
        "frequency_penalty": [0, 0.419, -0.233],
        "presence_penalty": [0, 0.613],
        "penalty_window": [0, 1, 3],
    },
    "dry": {
        "dry": [0.811],
        "dry_base": [1, 1.213],
        "dry_allowed_length": [1, 2],
        "dry_window": [0, 7],
        "dry_breakers": [(), ("\x02",)],
    },
    "no_repeat_ngram": {"no_repeat_ngram": [1, 2, 3]},
    "processors": {"processors": [(nudge,)]},
    "top_n_sigma": {"top_n_sigma": [0.53, 2.9]},
    "temperature": {"temperature": [0.41, 1.73]},
    "muse": {"muse": [0.713], "muse_top": [1, 3], "muse_start": [1, 0.917], "muse_ramp": [0, 3]},
    "smoothing": {"smoothing": [0.23], "smoothing_curve": [1, 1.5]},
    "top_k": {"top_k": [1, 7, 50, 300, 2000]},
    "tail_free": {"tail_free": [0.31, 0.93, 0.995]},
    "top_p": {"top_p": [0.37, 0.953]},
    "min_p": {"min_p": [0.003, 0.21]},
    "typical_p": {"typical_p": [0.23, 0.913]},
    "epsilon_cutoff": {"epsilon_cutoff": [3e-4, 0.07]},
    "eta_cutoff": {"eta_cutoff": [3e-4, 0.07]},
    "xtc": {"xtc": [1], "xtc_threshold": [0.013, 0.11]},
    "mirostat": {"mirostat": [1, 2], "mirostat_tau": [1.3, 4.1], "mirostat_eta": [0.1, 0.7]},
}


def random_logits(random, size):
    logits = random.normal(random.choice([-5, 0, 5]), random.choice([0.3, 3]), size)
    if random.random() < 0.5:
        logits = np.round(2 * logits) / 2
    logits[1:][random.random(size - 1) < random.choice([0, 0.5])] = -np.inf
    return row(logits)


def compare(random, order, size, steps):
    """How many steps were compared, before one came too close to call."""
    options = {
        option: values[random.integers(len(values))]
        for name in order
        for option, values in SETTINGS[name].items()
    }
    if "temperature" in options and random.random() < 0.5:
        options |= {"temperature": 1, "dynatemp": (0.6, 1.9), "dynatemp_exponent": 0.7}
    prompt = random.integers(3, size=random.integers(1, 20)).tolist()
    bans = random.integers(1, size, size=random.choice([0, 2])).tolist()
    fast = sampler(size, prompt=prompt, bans=bans, order=order, **options)
    plain = Plain(options, prompt)
    for step in range(steps):
        logits = random_logits(random, size)
        allowed = random.random(size) < random.choice([0.05, 0.9, 1])
        allowed[0] = True
        token = fast.choose(logits, 0, None if allowed.all() else mask(allowed))
        allowed[bans] = False
        expected = np.where(allowed, logits[0].astype(np.float64), -np.inf)
        for name in order:
            expected = getattr(plain, name)(expected)
        if plain.is_close:
            return step
        got = fast.candidates.row()
        assert np.flatnonzero(got > -np.inf).tolist() == np.flatnonzero(expected > -np.inf).tolist()
        np.testing.assert_allclose(softmax(got), softmax(expected), rtol=1e-4, atol=1e-6)
        plain.observe(token, expected)
        if random.random() < 0.3:  # a copy goes on as the original would, whatever that does
            original, fast = fast, fast.copy()
            original.choose(logits, 0)
    return steps


def test_random_stages_in_random_orders_equal_the_formulas(isa):
    compared = 0
    for seed in range(300):
        random = np.random.default_rng(seed)
        order = random.permutation(list(SETTINGS))[: random.integers(1, 8)].tolist()
        compared += compare(random, order, random.choice([5, 37, 300, 3000]), steps=6)
    assert compared > 0.9 * 300 * 6


@pytest.mark.parametrize("name", SETTINGS)
def test_each_stage_equals_its_formula_on_a_large_vocabulary(name):
    compared = sum(compare(np.random.default_rng(n), [name], 30011, steps=2) for n in range(8))
    assert compared >= 8


@pytest.mark.parametrize("name", ["penalties", "dry", "no_repeat_ngram", "mirostat"])
def test_state_stays_right_over_a_long_text(name):
    compared = sum(compare(np.random.default_rng(n), [name], 4, steps=90) for n in range(6))
    assert compared > 400


@settings(max_examples=150)
@given(
    unit=st.lists(st.integers(0, 2), min_size=1, max_size=9),
    flaws=st.lists(st.integers(0, 199), max_size=4),
    length=st.integers(0, 200),
    given_at_once=st.integers(0, 200),
    window=st.sampled_from([1, 5, 70, 1000]),
    least=st.integers(0, 4),
)
def test_repeats_equal_a_naive_search(unit, flaws, length, given_at_once, window, least):
    text = [3 + n % 2 if n in flaws else unit[n % len(unit)] for n in range(length)]
    repeats = _native.Repeats(np.array(text[:given_at_once], np.int32), window)
    for token in text[given_at_once:]:
        repeats.append(token)
    expected = [pair for pair in longest_matches(text[-window:]).items() if pair[1] >= least]
    assert sorted(zip(*repeats.followers(least), strict=True)) == sorted(expected)


def test_a_loop_of_100000_tokens_is_seen_whole():
    text = [n % 7 for n in range(100_000)]
    repeats = _native.Repeats(np.array(text[:-20], np.int32), 2**30)
    for token in text[-20:]:
        repeats.append(token)
    assert [each.tolist() for each in repeats.followers(2)] == [[100_000 % 7], [100_000 - 7]]
    for options in ({"dry": 0.8}, {"no_repeat_ngram": 5000}):
        got = distribution(np.zeros(7), prompt=text, **options)
        np.testing.assert_allclose(got, (np.arange(7) != 100_000 % 7) / 6)
