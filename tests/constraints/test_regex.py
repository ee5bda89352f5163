"""Regex masks, against Python's own engine by brute force."""

import itertools
import random
import re

import pytest

from dunnock import DunnockError
from dunnock.text import open_tokenizer
from support.constraining import BYTES, Pieces, accepts, allowed, constraint

TOKENS = Pieces([*BYTES, "aa", "ab", "ba", "b/", "/a", "aba", "bbb"])
TEXTS = ["".join(each) for n in range(7) for each in itertools.product("ab/", repeat=n)]


def random_regex(generator, room):
    """Its texts have at most `room` characters."""
    kind = generator.randrange(5) if room > 1 else 0
    if kind == 0:
        return generator.choice(["a", "b", "/", r"\/", "[ab]", "[a/]"])
    if kind == 1:
        return f"({random_regex(generator, room - 1)}|{random_regex(generator, room - 1)})"
    if kind == 2:
        counts = generator.choice(["?", "{2}", "{0,2}", "{1,2}?"])
        return f"(?:{random_regex(generator, room // 2)}){counts}"
    return random_regex(generator, room // 2) + random_regex(generator, room - room // 2)


def test_random_regexes():
    generator = random.Random(0)
    for _ in range(100):
        pattern = random_regex(generator, 6)
        whole = {text.encode() for text in TEXTS if re.fullmatch(pattern, text)}
        prefixes = {text[:n] for text in whole for n in range(len(text) + 1)}
        start = constraint(TOKENS, regex=pattern)
        for text in prefixes:
            state = start.copy()
            for byte in text:
                state.forced()
                state.advance(byte)
            wanted = {n for n, piece in enumerate(TOKENS.pieces) if text + piece in prefixes}
            assert allowed(state) == wanted | ({TOKENS.end_token} if text in whole else set())


@pytest.mark.parametrize(
    "pattern",
    [r"\d+", r"^[\w\s]*$", r"a.b", r"(?s)a.b", r"(?i)ab|\\d", r"[^\d]+", "a\nb", "(a*)*b"],
)
def test_classes_and_flags(pattern):
    start = constraint(regex=pattern)
    for text in ["", "12", "\u0663", "é", "a\nb", "aéb", "AB", "\\d", "a_ 1", "aaab", "\u00a0"]:
        assert accepts(start, text) == bool(re.fullmatch(pattern, text, re.ASCII)), text


@pytest.mark.parametrize("pattern", ["[a-z ]{2,9}", r"[A-Za-z ]{0,20}\.", r'[^"]{1,12}'])
def test_a_real_vocabulary(smollm2_folder, pattern):
    """Here llguidance allows whole slices of the vocabulary at once."""
    tokenizer = open_tokenizer(smollm2_folder, 49152)
    state = constraint(tokenizer, regex=pattern)
    state.advance(tokenizer.token_id("the"))
    mask = allowed(state)
    for token in range(max(tokenizer.specials.values()) + 1, tokenizer.size):
        if "\ufffd" not in (text := "the" + tokenizer.piece(token).decode(errors="replace")):
            fits = any(re.fullmatch(pattern, text + end) for end in ("", "."))
            assert (token in mask) == fits, text


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a(", "unclosed group"),
        ("a)(b", "unopened group"),
        ("(?=a)b", "look-around"),
        (r"a\b", "look-around"),
        (r"(a)\1", "backreferences"),
        ("a\\", "lone backslash"),
        ("(?x)a\nb", "flag x"),
        ("\\\\(?ix-s:a\nb)", "flag x"),
        (r"a[^\s\S]", "matches no text"),
        ("a\ud800", "not valid Unicode"),
        pytest.param("(" * 4000 + ")" * 4000, r"nested.*250", id="deep"),
        pytest.param("a" * 200_000, "limit", id="long"),
    ],
)
def test_errors(pattern, message):
    with pytest.raises(DunnockError, match=message):
        constraint(regex=pattern)


def test_text_that_only_looks_like_the_flag_x():
    assert accepts(constraint(regex=r"[(?x]\(?x\)"), "?(x)")


def test_each_draft_is_the_rest_of_the_forced_text():
    state = constraint(TOKENS, regex="cabd[xy]ef")
    for piece, draft in (("c", "cabd"), ("ab", "abd"), ("d", "d"), ("x", ""), ("e", "ef")):
        assert TOKENS.decode(state.forced()) == draft
        state.advance(TOKENS.pieces.index(piece.encode()))


def test_a_vast_count_does_not_hang():
    state = constraint(regex="((a{1000}){1000}){1000}")
    assert set(state.forced()) == allowed(state) == {97}
