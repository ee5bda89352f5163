"""Grammar masks, against a recogniser that has no lexer."""

import itertools
import json
import random

import pytest

from dunnock import DunnockError
from dunnock.decoding.constraints import gbnf, grammar, lexemes, matching
from dunnock.text import open_tokenizer
from support.constraining import (
    JSON_GRAMMAR,
    Earley,
    Pieces,
    accepts,
    allowed,
    constraint,
    walk,
)

# The accented letters share their first byte. Tokens end and begin inside them.
UNIVERSE = "abcéèê"
WORDS = ["".join(each) for n in (1, 2) for each in itertools.product("abcé", repeat=n)]
TOKENS = Pieces([*WORDS, "a", "è", "aba", "abc", b"\xc3", b"\xa9", b"\xa8", b"a\xc3", b"\xa9b"])
CLASSES = {"[ab]": "ab", "[b-c]": "bc", "[^a]": "bcéèê", ".": UNIVERSE, "[aè]": "aè", "[c-a]": ""}
COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2)}
COUNTS |= {"{2,}": (2, None), "{1,3}": (1, 3)}


@pytest.fixture(autouse=True)
def no_looking_ahead(monkeypatch):
    """The recogniser knows nothing of what a vocabulary can spell."""
    monkeypatch.setattr(matching, "_MOST_TRIED", 0)


def random_grammar(generator, is_recursive):
    """As GBNF, and as plain productions."""
    names, productions, fresh = ["root", "start", "x-1", "Y"], [], map(str, itertools.count())

    def item(callable_, depth):
        kind = generator.random()
        if kind < 0.25 and callable_:
            text = symbol = generator.choice(callable_)
        elif kind < 0.4 and depth:
            symbol = next(fresh)
            text = f"({alternatives(symbol, callable_, depth - 1)})"
        elif kind < 0.55:
            text = generator.choice(list(CLASSES))
            symbol = frozenset(CLASSES[text])
        else:
            word = "".join(generator.choices("aabbcéè", k=generator.randint(1, 3)))
            text, symbol = f'"{word}"', next(fresh)
            productions.append((symbol, tuple(map(frozenset, word))))
        if generator.random() < 0.7:
            return text, symbol
        mark, name = generator.choice(list(COUNTS)), next(fresh)
        least, most = COUNTS[mark]
        productions.extend((name, (symbol,) * n) for n in range(least, (most or least) + 1))
        if most is None:
            productions.append((name, (name, symbol)))
        return text + mark, name

    def alternatives(name, callable_, depth):
        texts = []
        for _ in range(generator.randint(1, 3)):
            items = [item(callable_, depth) for _ in range(generator.choice([0, 1, 2, 2, 3, 3]))]
            productions.append((name, tuple(symbol for _, symbol in items)))
            texts.append(" ".join(text for text, _ in items))
        return " | ".join(texts)

    # The brackets keep an empty last alternative from running on to the next line.
    lines = [
        f"{name} ::= ({alternatives(name, names if is_recursive else names[index + 1 :], 1)})"
        for index, name in enumerate(names)
    ]
    return "\n".join(lines), productions


def expected(recogniser, content):
    def is_prefix(content):
        for ending in [b""] if content[-1:] != b"\xc3" else [b"\xa8", b"\xa9", b"\xaa"]:
            text = (content + ending).decode(errors="replace")
            if "\ufffd" not in text and recogniser.is_prefix(text):
                return True
        return False

    tokens = {n for n, piece in enumerate(TOKENS.pieces[:-1]) if is_prefix(content + piece)}
    is_whole = recogniser.is_whole(content.decode(errors="replace"))
    return tokens | {TOKENS.end_token} if is_whole else tokens


def check_random_grammar(seed, is_recursive):
    generator = random.Random(seed)
    text, productions = random_grammar(generator, is_recursive)
    recogniser = Earley(productions)
    if recogniser.is_empty:
        with pytest.raises(DunnockError, match="matches no text"):
            constraint(TOKENS, grammar=text)
        return
    start = constraint(TOKENS, grammar=text)
    for _ in range(3):
        state, content = start.copy(), b""
        for _ in range(6):
            wanted = expected(recogniser, content)
            if generator.random() < 0.5:
                state.forced()
            assert allowed(state) == wanted, (text, content)
            assert state.is_complete == (TOKENS.end_token in wanted)
            assert state.is_finished == (wanted == {TOKENS.end_token})
            if state.is_finished:
                break
            token = generator.choice(sorted(wanted - {TOKENS.end_token}))
            state.advance(token)
            content += TOKENS.pieces[token]


@pytest.mark.parametrize("is_recursive", [False, True])
def test_random_grammars(is_recursive):
    for seed in range(80):
        check_random_grammar(seed, is_recursive)


def test_random_grammars_in_single_characters(monkeypatch):
    monkeypatch.setattr(lexemes, "_EFFORT", 0)
    for seed in range(1000, 1020):
        check_random_grammar(seed, True)


@pytest.mark.parametrize("nesting", ["", ' | "(" root ")"'])
@pytest.mark.parametrize(
    ("root", "others", "good", "bad"),
    [
        ('w "s"', "w ::= [a-z]+", "cats", "cat"),
        ("n n", "n ::= [0-9]+", "12", "1"),
        ('"a" "bd" | "abc" "bd"', "", "abd", "abcd"),
        ('w "è"', 'w ::= "é"+', "ééè", "éé"),
        ('start "."', 'start ::= . "x"', "\nx.", "x."),
    ],
)
def test_the_lexer_traps(root, others, good, bad, nesting):
    start = constraint(grammar=f"root ::= {root}{nesting}\n{others}")
    assert accepts(start, good)
    assert not accepts(start, bad)
    assert accepts(start, f"(({good}))") == bool(nesting)


def test_a_json_grammar_keeps_its_strings_whole():
    """Its speed depends on this."""
    given = gbnf.parsed(JSON_GRAMMAR, None, 0)
    rules = lexemes.with_lexemes(grammar.simplified(given, grammar.UNICODE))
    text = rules["pair"].parts[0]
    assert isinstance(text, grammar.Lexeme)
    assert isinstance(text.body.parts[1], grammar.Repeat)


def test_walks_under_a_json_grammar_parse():
    start, generator = constraint(grammar=JSON_GRAMMAR), random.Random(0)
    texts = [
        walk(start, generator, weight=lambda n: 30 if n in b'"]},{[' else 1) for _ in range(30)
    ]
    assert sum(json.loads(bytes(text)) != [] for text in texts if text) > 10


def test_every_split_of_forced_text_is_allowed_and_the_usual_one_is_drafted(smollm2_folder):
    tokenizer, text = open_tokenizer(smollm2_folder, 49152), "Unquestionably, the answer is"
    state = constraint(tokenizer, grammar=f'root ::= "{text}" [ab]')
    assert state.forced() == tokenizer.encode(text)
    prefixes = {tokenizer.decode([token]) for token in allowed(state)}
    assert {"U", "Un"} <= prefixes
    assert all(map(text.startswith, prefixes))
    assert accepts(state, [tokenizer.token_id(c) for c in text + "b"])
