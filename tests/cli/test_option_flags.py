"""From what is typed to options. No model is loaded."""

import math
import shlex
import sys

import pytest

from dunnock import DunnockError
from dunnock.cli.main import _parse
from dunnock.cli.option_flags import given_options, in_force, parse_option
from dunnock.cli.showing import checked_choices, options_for, with_k_settled
from dunnock.options import resolve

BEAMS = {"beams": 8, "temperature": 0.0}


def typed(line):
    return checked_choices(given_options(_parse(["run", *shlex.split(line)])))


def after_set(line):
    return checked_choices(dict([parse_option(line)]))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize("read", [typed, after_set])
@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("--dynatemp 0.5,1.5", (0.5, 1.5)),
        ("--drugs A=0.1", {"A": 0.1}),
        ("--drugs A=.1,Q=0.2", {"A": 0.1, "Q": 0.2}),
        ("--drugs-shape 0.3:1", ((0.3, 1),)),
        ("--drugs-shape 0:0,0.3:1", ((0, 0), (0.3, 1))),
        ("--logit-bias 15=-5,the=-inf", {15: -5, "the": -math.inf}),
        ("--logit-bias ,=2", {",": 2}),
        ("--logit-bias a==2", {"a=": 2}),
        ("--logit-bias -=-2", {"-": -2}),
        ("--order top_k,temperature", ("top_k", "temperature")),
        ("--stop a,b", ("a,b",)),
        ("--stop ---", ("---",)),
        ("--regex -?[0-9]+", "-?[0-9]+"),
        ("--regex [1]", "[1]"),
        ("--frequency-penalty -1e-2", -0.01),
        ("--length-penalty -.5", -0.5),
        ("--beam 4", 4),
        ("--rank mbr", "mbr"),
        ("--show 3", 3),
    ],
)
def test_flags_and_set_read_values_alike(read, line, value):
    assert list(read(line).values()) == [value]


@pytest.mark.parametrize(
    ("read", "line", "options"),
    [
        (typed, "--drugs A=1 --drugs H=2", {"drugs": {"A": 1, "H": 2}}),
        (typed, "--logit-bias ' the=1'", {"logit_bias": {" the": 1}}),
        (typed, "--no-examples --no-dry-breakers", {"examples": (), "dry_breakers": ()}),
        (typed, "--stop=-- --heal -t 1 -t 0", {"stop": ("--",), "heal": True, "temperature": 0}),
        (after_set, 'logit_bias {"15": -5, " a": 1}', {"logit_bias": {15: -5, " a": 1}}),
        (after_set, "drugs=A=1", {"drugs": {"A": 1}}),
        (after_set, "dynatemp [0, 2]", {"dynatemp": (0, 2)}),
        (after_set, "examples []", {"examples": ()}),
        (after_set, 'ban_tokens "5"', {"ban_tokens": ("5",)}),
        (after_set, r'stop "\n"', {"stop": ("\n",)}),
        (after_set, "beam 3", {"beams": 3}),
        (after_set, "explain True", {"explain": True}),
    ],
)
def test_the_forms_that_only_one_has(read, line, options):
    assert read(line) == options


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--dynatemp 1", "two temperatures"),
        ("--dynatemp 1,2,3", "two temperatures"),
        ("--drugs 0.1", "KEY=NUMBER"),
        ("--drugs X=0.1", "H, Q, A"),
        ("--logit-bias 1=nan", "finite"),
        ("--drugs-shape 1", "depth"),
        ("--top-p -inf", "top_p must be"),
        ("--stop --heal", "expected one argument"),
        ("--examples 1 --no-examples", "conflict"),
        ("--show 0", "--show must be"),
        ("--rank best", "score, mbr, regex or file.py:function"),
        ("--processors absent.py:f", "no 'absent.py'"),
        ("--rank mine.py:shortst", "no function 'shortst'. Did you mean shortest"),
        ("--rank broken.py:f", r"(?s)NameError.*broken.py, line 2\n    oops"),
        ("--rank unparsed.py:f", r"SyntaxError.*unparsed.py, line 1"),
        ("--json-schema {}", "takes a file"),
        ("--grammar .", "Cannot read"),
        ("--grammar empty.gbnf", "empty.gbnf is empty"),
        ("--grammar latin.gbnf", "latin.gbnf is not UTF-8"),
    ],
)
def test_bad_values(folder, line, cause):
    files = {
        "mine.py": b"shortest = len",
        "broken.py": b"\noops",
        "unparsed.py": b"def",
        "empty.gbnf": b"\n",
        "latin.gbnf": b"\xe9",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(DunnockError, match=cause):
        typed(line)


def test_a_file_may_have_a_byte_order_mark_and_windows_line_ends(folder):
    (folder / "a b.gbnf").write_bytes('\ufeffroot ::= a\r\na ::= "é"\r\n'.encode())
    expected = {"grammar": 'root ::= a\na ::= "é"\n'}
    assert typed("--grammar 'a b.gbnf'") == after_set("grammar a b.gbnf") == expected


def test_a_file_of_functions_runs_once_until_it_changes(folder):
    (folder / "beside_mine.py").write_text("VALUE = 1")
    source = "import beside_mine\ndef f(a, b): return beside_mine.VALUE"
    (folder / "json.py").write_text(source)
    options = typed("--rank json.py:f --processors json.py:f")
    assert (options["rank"](0, 0), options["processors"]) == (1, (options["rank"],))
    (folder / "json.py").write_text(source + " + 1")
    assert after_set('processors ["json.py:f"]')["processors"][0](0, 0) == 2
    assert sys.modules["json"].dumps(1) == "1"


@pytest.mark.parametrize(
    ("line", "defaults", "options", "show"),
    [
        ("-k 5", {}, {"top_k": 5}, None),
        ("-k 5", BEAMS, {}, 5),
        ("-k 1", BEAMS, {}, None),
        ("-k 12", BEAMS, {"beams": 12}, 12),
        ("-k 5 --beam 2", {}, {"beams": 5}, 5),
        ("-k 5 -t 1", BEAMS, {"temperature": 1, "top_k": 5}, None),
        ("--top-k 5", BEAMS, {"top_k": 5}, None),
        ("--show 3", {}, {"beams": 3}, 3),
        ("--show 3 -t 1", BEAMS, {"temperature": 1, "samples": 3}, 3),
        ("--show 3 -s 9", {}, {"samples": 9}, 3),
        ("--show 12 --rank mbr", {}, {"rank": "mbr", "samples": 12}, 12),
    ],
)
def test_show_and_k(line, defaults, options, show):
    choices = with_k_settled(typed(line), defaults)
    assert (options_for(choices, defaults), choices.get("show")) == (options, show)


@pytest.mark.parametrize(("line", "cause"), [("-k 2 --show 3", "only one"), ("-k 65", "is 64")])
def test_what_cannot_be_shown(line, cause):
    with pytest.raises(DunnockError, match=cause):
        options_for(with_k_settled(typed(line), BEAMS), BEAMS)


def test_the_options_in_force_are_short_and_copy_nothing(folder):
    class Judge:
        def __call__(self, prompt, completions): ...
        def __deepcopy__(self, memo):
            raise AssertionError

    (folder / "g.gbnf").write_text("# long\n" * 99)
    options = typed("--grammar g.gbnf --beams 2 --seed 1") | {"rank": Judge(), "processors": max}
    assert in_force(resolve(options, {})) == (
        "max_tokens=256, processors=[max], beams=2, rank=Judge, grammar=g.gbnf"
    )
    assert "seed=1" in in_force(resolve(typed("-t 0 --drugs A=1 --seed 1"), {}))
    assert len(in_force(resolve({"logit_bias": dict.fromkeys(range(999), 1)}, {}))) < 130
