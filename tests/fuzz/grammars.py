"""Random GBNF: mostly sound, with counts, recursion and escapes at their extremes."""

from support.constraining import JSON_GRAMMAR

_NAMES = ["root", "a", "b", "c-1"]
_ATOMS = r"""
"a" "ab" "" "\n" "é" "\x00" "\uD800" "\U0010FFFF" "\UFFFFFFFF" [a-c] [^a] [] [^] [z-a] [0-9]
[^\x00-\U0010FFFF] [\uD800-\uDFFF] [\x00-\UFFFFFFFF] . <[0]> <[97-99,5]> !<[98]> !<[0-256]> <end>
!<end> <[256]> <[999]> <a>
""".split()  # noqa: SIM905
_COUNTS = ["*", "+", "?", "{0}", "{2}", "{1,}", "{0,3}", "{0,2000}", "{100000}", "{7,100000}"]
_SCRAPS = [*'"[]()<>{}|\\#!^-,\n\r\0\ud800', "::=", "9" * 5000, "(" * 40, "?" * 200, *_ATOMS]


def random_grammar(random):
    if random.random() < 0.2:
        text = JSON_GRAMMAR
    else:
        text = "\n".join(f"{name} ::= {_expression(random, 3)}" for name in _NAMES)
    for _ in range(random.choice([0, 0, 1, 3])):
        at = random.randrange(len(text) + 1)
        scrap = random.choice([*_SCRAPS, *_COUNTS, text[at : at + 9] * 50])
        text = text[:at] + scrap + text[at + random.randrange(3) :]
    return text


def _expression(random, depth):
    roll = random.random()
    if not depth or roll < 0.3:
        return random.choice(random.choice([_ATOMS[:3], _ATOMS, _NAMES]))
    if roll < 0.55:
        return f"({_expression(random, depth - 1)}){random.choice(_COUNTS)}"
    parts = [_expression(random, depth - 1) for _ in range(random.randint(2, 3))]
    return f"({random.choice([' ', ' | ']).join(parts)})"
