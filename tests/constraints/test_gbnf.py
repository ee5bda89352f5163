"""GBNF's syntax, its token items, its errors and its limits."""

import concurrent.futures

import pytest

from dunnock import DunnockError
from dunnock.decoding.constraints import gbnf, lark
from support.constraining import BYTES, Pieces, accepts, allowed, constraint

CHAT = Pieces([*BYTES, "ab"], ("<end>", "<think>", "</think>", "<other>"))
AB, END, THINK, THOUGHT, OTHER = range(256, 261)


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('\ufeff# note\r\nroot ::= a # note\r\n\r\na ::= "#"\r\n', ["#"], [""]),
        ('root ::= a\ra ::= "x"', ["x"], ["a"]),
        ('root ::=\n  "a" |\n  # note\n  ("b"\n "c"\n | "d")', ["a", "bc", "d"], ["b"]),
        ('root ::= | "a"', ["", "a"], ["aa"]),
        ('root ::= "a" |', ["", "a"], ["aa"]),
        ('root ::= ""', [""], ["a"]),
        ('root ::= "a" [] "" () "b"', ["ab"], ["a"]),
        (r'root ::= "\x41\xe9\u5c0f\U0001F426\t\r\n\\\"\[\]"', ['Aé小🐦\t\r\n\\"[]'], []),
        (r"root ::= [-a] [b-] [\]\-^] [^^]", ["-b]x", "a--\n", "ab^é"], ["ab]^", "aa]x"]),
        (r"root ::= [\uD000-\uE100] [^\x00-\U0010FFFE]", ["\ue000\U0010ffff"], ["\ue000a"]),
        ("root ::= . .", ["🐦\n", "\0a"], ["🐦", "abc"]),
        ('root ::= "ab"{2} "c" { 1 , 2 } "d"{1,} "e"{0}', ["ababcd", "ababccdd"], ["abbcd"]),
        ('root ::= "a"{2}{2}?', ["", "aaaa"], ["aa"]),
        ('root ::= "a\nb"', ["a\nb"], ["ab"]),
        ('root ::= "a\r\nb" [\r\n]', ["a\nb\n"], ["a\r\nb\n", "a\nb\r"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ('root ::= root "+" root | [0-9]', ["1+2+3"], ["1+"]),
        ('root ::= ("(" root ")"){0,40}', ["()" * 40, "(()())"], ["()" * 41]),
        ('root ::= "a" | "b" never\nnever ::= "c" never', ["a"], ["b", "bc"]),
    ],
)
def test_syntax(text, good, bad):
    start = constraint(grammar=text)
    assert [each for each in good + bad if accepts(start, each)] == good


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= a\r\n\r\na ::= numbr\r\nnumber ::= "1"', "line 3.*'numbr' is not.*mean number"),
        ('root ::= "a"\nunused ::= b', "line 2.*'b' is not defined"),
        ('start ::= "a"', "no rule named root"),
        ("# nothing", "no rule named root"),
        ('root ::= "a"\nb = "c"', "line 2, column 3: expected ::="),
        ('root ::= "a"\n  | "b"', r"line 2.*end the line before with the \|"),
        ("root ::= my_rule", "line 1.*letters, digits and hyphens"),
        ("root ::= 'a'", "double quotes"),
        ('\nroot ::= "a\n\n', "line 2.*never closed"),
        ("root ::= [a-", "never closed"),
        ('root ::= ("a"\n\n', r"\( on line 1"),
        ('root ::= "a")', "line 1, column 13"),
        (r"root ::= [\d]", r"\\d does not begin"),
        (r'root ::= "\x4"', r"\\x does not begin"),
        ('root ::= * "a"', "nothing to repeat"),
        ('root ::= ""*', "nothing to repeat"),
        ('root ::= "a"{,3}', "expected a number"),
        ('root ::= "a"{3,2}', "backwards"),
        ('root ::= "a"{3', "expected }"),
        ('root ::= "a" root', "matches no text"),
        (r'root ::= "\uD800"', "matches no text"),
        ("root ::= <[999]>", "line 1.*0 to 256"),
        ("root ::= <nope>", "line 1.*not one token"),
        ('root ::= !"a"', "expected a token"),
        ("root ::= !<[0-256]>", "leaves no token"),
    ],
)
def test_errors(text, message):
    with pytest.raises(DunnockError, match=message):
        constraint(grammar=text)


@pytest.mark.parametrize(
    "text",
    [
        "root ::= " + "(" * 50_000,
        'root ::= "a"' + "*" * 50_000,
        "root ::= " + '"a" ' * 60_000,
        'root ::= "a"{' + "9" * 5000 + "}",
        "".join(f'r{n} ::= "a"\n' for n in range(6000)),
        "root ::= r0\n" + "".join(f'r{n} ::= "a" r{(n + 1) % 1000}?\n' for n in range(1000)),
        "root ::= " + " ".join(f"<[{n}]>" for n in range(100)),
    ],
    ids=["groups", "stars", "length", "count", "rules", "chain", "tokens"],
)
def test_limits(text):
    with pytest.raises(DunnockError, match="limit"):
        constraint(grammar=text)


@pytest.mark.parametrize("body", ['"a" {0}?', '"a" | "(" {0} ")" root'])
def test_the_longest_chain_of_rules_works_in_a_thread(body):
    last = lark.MOST_DEPTH // 3 - 3
    lines = [f"r{n} ::= {body.format(f'r{n + 1}')}" for n in range(last)]
    text = "\n".join(["root ::= r0", *lines, f'r{last} ::= "a"'])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert accepts(pool.submit(constraint, grammar=text).result(), "a")


def test_a_vast_forced_text_is_drafted_in_part():
    rules = [f"r{n} ::= r{n + 1} r{n + 1}" for n in range(50)]
    state = constraint(grammar="\n".join(["root ::= r0", *rules, 'r50 ::= "a"']))
    assert set(state.forced()) == allowed(state) == {97}


def test_the_deepest_nesting_works():
    depth = gbnf.MOST_NESTING
    text = "root ::= " + '"a" ("b" | ' * depth + "root" + ")?" * depth
    assert accepts(constraint(grammar=text), "a" * 40 + "b")


def test_token_items():
    start = constraint(CHAT, grammar="root ::= <think> !</think>* </think> [a-z]+")
    assert allowed(start) == {THINK}
    assert accepts(start, [THINK, AB, 33, THINK, THOUGHT, AB])
    assert accepts(start, [THINK, THOUGHT, 97])
    assert not accepts(start, [THINK, THOUGHT, 33])
    assert not accepts(start, [THINK, OTHER, THOUGHT, 97])
    assert not accepts(start, "<think></think>a")


def test_a_named_token_is_never_text():
    start = constraint(CHAT, grammar=f'root ::= [a-z]* <[{AB},48-49]> "!"')
    assert accepts(start, [97, 98, AB, 33])
    assert accepts(start, [49, 33])
    assert not accepts(start, [AB, AB, 33])
    assert not accepts(start, [97, 98, 33])


def test_a_token_may_be_read_as_text_or_by_any_item():
    start = constraint(CHAT, grammar='root ::= !<think>* "ab!" | !<other> "?" | <other> "."')
    for tokens in ([AB, AB, 33], [AB, 33], [AB, 63], [THINK, 63], [OTHER, 46], [OTHER, AB, 33]):
        assert accepts(start, tokens)
    assert not accepts(start, [OTHER, 63])


def test_readings_that_double_with_each_token_are_refused_early():
    start = constraint(CHAT, grammar="root ::= ([a-z] | !<think>)*")
    assert accepts(start, "abcd")
    with pytest.raises(DunnockError, match="over 16 ways"):
        accepts(start, "abcde")


def test_a_grammar_may_end_with_a_stop_token():
    state = constraint(CHAT, grammar='root ::= "a" <end> | "b" <end> "c" | "bd"')
    other = state.copy()
    state.advance(97)
    other.advance(98)
    assert (allowed(state), allowed(other)) == ({END}, {100})


def test_a_token_too_long_for_llguidance_is_never_allowed():
    tokenizer = Pieces([*BYTES, "a" * 1000, "a" * 5000])
    assert allowed(constraint(tokenizer, grammar='root ::= "a"+')) == {ord("a"), 256}
