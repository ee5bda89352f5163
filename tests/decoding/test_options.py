"""The caller's options over a model's defaults."""

import pytest

from dunnock import DunnockError
from dunnock.options import resolve

REGEX = {"temperature": 0.0, "beams": 8, "beam_stop": "heuristic", "rank": "regex"}
QA = {"temperature": 0.7, "top_p": 0.95, "top_k": 0}


@pytest.mark.parametrize(
    ("defaults", "given", "expected"),
    [
        ({}, {"mirostat": 2}, {"top_k": 0, "temperature": 0.8}),
        (QA, {"mirostat": 1}, {"top_p": 1, "temperature": 0.7}),
        (QA, {"beams": 4}, {"top_p": 1, "temperature": 0}),
        ({}, {"beams": 4, "temperature": 0, "top_k": 0}, {"beams": 4}),
        ({}, {"mirostat": 2, "top_k": 0}, {"mirostat": 2}),
        ({}, {"mirostat": 0, "mirostat_tau": 3}, {"top_k": 50}),
        (REGEX, {}, {"beams": 8}),
        (REGEX, {"length_penalty": 1}, {"beams": 8}),
        (REGEX, {"temperature": 0.5}, {"beams": 1, "rank": "regex"}),
        (REGEX, {"temperature": 0}, {"beams": 1}),
        (REGEX, {"samples": 4}, {"beams": 1, "temperature": 0.8}),
        (REGEX, {"drugs": {"A": 0.1}}, {"beams": 1, "temperature": 0}),
        (REGEX, {"rank": "mbr"}, {"beams": 1, "samples": 10, "temperature": 0.8}),
        ({}, {"utility": "exact", "samples": 3}, {"rank": "mbr", "samples": 3}),
        (QA, {"order": ["min_p"], "min_p": 0.1}, {"top_p": 1, "temperature": 1}),
        ({}, {"order": ["temperature"]}, {"top_k": 0, "temperature": 0.8}),
        ({}, {"order": "llama.cpp"}, {"top_k": 50}),
        ({}, {"rank": "mbr", "beams": 4}, {"samples": 1}),
    ],
)
def test_a_default_gives_way(defaults, given, expected):
    options = resolve(given, defaults)
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    "given",
    [
        {"beams": 2, "temperature": 0.5},
        {"beams": 2, "samples": 2},
        {"beams": 2, "drugs": {"H": 0.1}},
        {"mirostat": 2, "top_k": 40},
        {"mirostat": 1, "xtc": 0.5},
        {"dynatemp": (0.5, 1), "temperature": 1},
        {"dynatemp": (0.5, 1), "temperature": 0},
        {"regex": "a", "json_schema": {}},
        {"grammar": 'root ::= "a"', "regex": "a"},
        {"utility": "exact", "rank": "score"},
    ],
)
def test_options_that_conflict_name_each_other(given):
    with pytest.raises(DunnockError) as error:
        resolve(given, {})
    assert all(name in str(error.value) for name in given)


@pytest.mark.parametrize(
    ("name", "value", "needs"),
    [
        ("mirostat_tau", 3, "mirostat"),
        ("muse_start", 0.5, "muse_ramp"),
        ("dry_base", 2, "dry"),
        ("penalty_window", 64, "repetition_penalty"),
        ("length_penalty", 1, "beams"),
        ("examples", ["a"], "regex"),
    ],
)
def test_a_setting_without_its_method_is_not_ignored(name, value, needs):
    with pytest.raises(DunnockError, match=f"{name} .*{needs}"):
        resolve({name: value}, {})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dynatemp", 1),
        ("dynatemp", (2, 1)),
        ("dynatemp", (1, 2, 3)),
        ("drugs", {"K": 0.1}),
        ("drugs", 0.1),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", {1: float("nan")}),
        ("smoothing_curve", 4),
        ("beams", 65),
        ("mirostat", True),
        ("rank", "best"),
        ("processors", ["len"]),
    ],
)
def test_a_value_of_the_wrong_kind(name, value):
    with pytest.raises(DunnockError, match=name):
        resolve({name: value}, {})
