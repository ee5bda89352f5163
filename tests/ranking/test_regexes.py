import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dunnock import Completion, Timing
from dunnock.decoding.ranking import ranked, regexes
from dunnock.decoding.ranking.examples import examples_in
from dunnock.decoding.ranking.regexes import merit
from dunnock.options import Options
from support.needs import shared

ENDLESS = ("/^(a+)+$/", ["a" * 60 + "!"])


def order(scored, prompt="", **options):
    completions = [Completion(t, [], [], "stop", 0, s, None, Timing(0, 0)) for t, s in scored]
    return [each.text for each in ranked(Options(rank="regex", **options), prompt, completions)]


@pytest.mark.parametrize("checkpoint", ["irex", "irex-prefix"])
def test_the_scripts_examples_and_order(checkpoint):
    expected = json.loads(shared(f"checkpoints/{checkpoint}/expected.json").read_text())
    for request in expected["requests"]:
        assert examples_in(request["text"]) == request["examples"]
        assert order(request["beam"][::-1], request["text"]) == request["best"]


def test_each_criterion_outweighs_the_later_ones():
    best_first = [r"/(?=\d)/", "/1/", r"/(?=1)/", "/x/", "/y/", "/(?=x)/", "/(/", "1"]
    scores = [-9, -8, -7, -5, -6, -4, -1, -2]
    assert order(list(zip(best_first, scores, strict=True))[::-1], "like 1 or 2") == best_first


def test_given_examples_replace_those_in_the_request():
    scored = [("/x/", -1), ("/1/", -2), ("/2/", -3)]
    assert order(scored, "like 1")[0] == "/1/"
    assert order(scored, "like 1", examples=("2",))[0] == "/2/"
    assert order(scored, "like 1", examples=())[0] == "/x/"


@pytest.mark.parametrize(
    ("request_", "examples"),
    [
        ("a colour LIKE: '#fff' OR `#000`, #fff", ["#fff", "#000"]),
        ("e.g. 1, 2; 3, and 4 or 5", ["1", "2", "3", "4"]),
        ("a price such as $1.50 with cents, not 7", ["$1.50"]),
        ("for instance, v1.2?", ["v1.2"]),
        ("a phone like (555) 123-4567", ["(555) 123-4567"]),
        ("words like cat or 2 dogs", []),
        (f"like {'1' * 40} or {'2' * 41}", ["1" * 40]),
        ("unlike 12, a regex 13", []),
        ("as YYYY-MM-DD, or hh:mm:ss, like 5%", ["5%", "2024-01-31", "12:01:59"]),
        ("m/d/yy", ["1/9/24"]),
        ("m/d, hh:ss, ddd-mm", []),
    ],
)
def test_examples_in_a_request(request_, examples):
    assert examples_in(request_) == examples


@pytest.mark.parametrize(
    ("text", "examples", "matched"),
    [
        ("/b/", ["abc", "x", "b"], 2),
        ("/a$/", ["a\n"], 0),
        (r"/\d/", ["\u0663"], 0),
        (" /a/b/i\n", ["A/B"], 1),
        ("/a/g", ["a", "a", "a"], 3),
        ("/a\0b/", ["a\0b", "a"], 1),
        ("/\ud800|é/", ["\ud800", "é"], 2),
        ('/"+`${x}`+"/', ['"`${x}`"', "x"], 0),
        ("/'\"/", ["'\""], 1),
    ],
)
def test_matching_is_an_unanchored_javascript_search(text, examples, matched):
    assert merit(text, examples)[:2] == (True, matched)


@pytest.mark.parametrize(
    "text",
    [
        *("", "/", "a", "a/b/", "/a", "/(/", "/a/x", "/a/ii", "/[b-a]/", "/(?P<a>b)/"),
        "/a/.test('a')",
        pytest.param(f"/{'(?:' * 10**5}{')' * 10**5}/", id="deep"),
    ],
)
def test_what_does_not_compile(text):
    assert merit(text, ["a"]) == (False, 0, False)


@pytest.mark.parametrize(
    "pattern",
    r"""
    ^\d{3}-\d{2,}\.\w{1,4}?$  \b(?:a|b)+?\B  [^\s\]\/a-z-]*  (\w+\.)+  (a+b+)*  (\d+\D+)+  (a+){2}
    (a*){2,9}  ([^a]+a+)+  .\-\\  é+  (a|)b  (a{1})+  (\d{2}-)+
    """.split(),  # noqa: SIM905
)
def test_in_scope(pattern):
    assert merit(f"/{pattern}/", []) == merit(f"/{pattern}/i", []) == (True, 0, True)
    assert merit(f"/{pattern}/g", []) == (True, 0, False)


@pytest.mark.parametrize(
    "pattern",
    r"""
    (?=a)  (?<!a)b  (?<n>a)  (a)\1  \n  [\t]  \x41  \p  a{  a]  a{,2}  [a-\d]  (a?)*  (a|)+  (^)*
    (a+)+  ((a{2}))*  (b|a+){2,}  (\w+\d+)*  (.?x+-)+  ([a-f]+[^x]+)+  ((ab)+c+)+  x((a+)+){2}
    """.split(),  # noqa: SIM905
)
def test_out_of_scope(pattern):
    assert merit(f"/{pattern}/", []) == (True, 0, False)


@given(st.lists(st.sampled_from([*"ab()[]^$|*+?-.\\", "(?:", "{2}", r"\d", "(?="]), max_size=9))
def test_patterns_in_scope_mean_the_same_as_in_python(pieces):
    pattern, examples = "".join(pieces), ["", "a", "ab-", "bb1", "aab."]
    found = merit(f"/{pattern}/", examples)
    if found.in_scope and not re.search(r"\[\^?\]|\[.*(\[|--|\|\|)", pattern):
        assert found.matched == sum(bool(re.search(pattern, each)) for each in examples)


def test_endless_backtracking_is_stopped_and_matches_nothing():
    text, examples = ENDLESS
    assert order([(text, -1), ("/a/", -2), ("/(/", 0)], examples=examples) == ["/a/", text, "/(/"]


def test_the_memory_limit(monkeypatch):
    monkeypatch.setattr(regexes, "SECONDS", 60)
    assert merit("/^(?:a|b)*$/", ["a" * 1000]).matched == 1
    assert merit("/^(?:a|b)*$/", ["a" * (regexes.MEMORY_BYTES // 8)])[:2] == (True, 0)


def test_busy_threads_do_not_use_up_a_harmless_patterns_time(monkeypatch):
    """An interruption that comes early, as it does then, is not the pattern's fault."""

    class Hurried:
        def __init__(self):
            self.context, self.limits = real(), [1e-6]

        def __getattr__(self, name):
            return getattr(self.context, name)

        def set_time_limit(self, seconds):
            self.context.set_time_limit(self.limits.pop() if self.limits else seconds)

    real = regexes.quickjs.Context
    monkeypatch.setattr(regexes.quickjs, "Context", Hurried)
    monkeypatch.setattr(regexes, "SECONDS", 60)
    assert merit("/a*b/", ["a" * 500 + "!b"]).matched == 1


def test_threads_rank_at_once():
    work = [ENDLESS if n % 40 == 0 else (f"/^{n}$/", [str(n), "x"]) for n in range(160)]
    start = threading.Barrier(4)
    with ThreadPoolExecutor(4, initializer=start.wait) as pool:
        found = list(pool.map(lambda each: merit(*each).matched, work))
    assert found == [int(n % 40 != 0) for n in range(160)]
