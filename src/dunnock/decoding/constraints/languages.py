"""A grammar, a regex or a schema, compiled to llguidance's matcher."""

import re
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

import llguidance
import numpy as np

from dunnock.decoding.constraints import gbnf, grammar, lark, schema
from dunnock.decoding.constraints.grammar import NOTHING, ROOT, UNICODE, Ranges, Tokens
from dunnock.decoding.constraints.lexemes import with_lexemes
from dunnock.decoding.constraints.lexicon import MARKS, Lexicon
from dunnock.decoding.constraints.patterns import pattern_fault
from dunnock.engine import Allowed
from dunnock.errors import DunnockError, listed
from dunnock.text import Tokenizer
from dunnock.text.tokenizer import check_text

# Forcing would narrow each mask to the usual tokens of the text that must come next.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=5_000_000,
    step_max_items=10_000_000,
    verbose_errors=False,
)
_DEAD_END = "NoExtension"  # how llguidance begins to say that no text is left


class Language(NamedTuple):
    name: str  # for messages
    matcher: llguidance.LLMatcher
    marks: tuple[Allowed, ...] = ()  # the tokens that each mark stands for
    named: Allowed | None = None  # the tokens that token items name, and so are never text
    is_json: bool = False
    keeps_to_alphabet: bool = False  # whether it needs no character that the vocabulary lacks


def from_grammar(text: str, tokenizer: Tokenizer, lexicon: Lexicon) -> Language:
    given = gbnf.parsed(text, tokenizer.token_id, len(lexicon.spellings))
    rules = grammar.simplified(given, lexicon.alphabet)
    if rules[ROOT] is NOTHING:
        raise _no_text(given, tokenizer, lexicon.alphabet)
    items = {
        (leaf.ids, leaf.is_negated)
        for leaf in grammar.leaves(grammar.Series(parts=tuple(rules.values())))
        if isinstance(leaf, Tokens)
    }
    marks, named, of_item = _marks(sorted(items), lexicon)
    source = lark.written(with_lexemes(rules), lambda item: of_item[item.ids, item.is_negated])
    matcher = _matcher("grammar", source, lexicon)
    return Language("grammar", matcher, marks, named, keeps_to_alphabet=True)


def _no_text(rules: grammar.Rules, tokenizer: Tokenizer, alphabet: Ranges) -> DunnockError:
    rules = grammar.simplified(rules, UNICODE)
    if rules[ROOT] is NOTHING:
        return DunnockError(
            "The grammar matches no text: each way through root meets an empty class, or a rule "
            "that never ends. Give that rule an alternative."
        )
    lacking = {
        chr(leaf.ranges[0][0])
        for leaf in grammar.leaves(grammar.Series(parts=tuple(rules.values())))
        if isinstance(leaf, grammar.Characters) and not grammar.common(leaf.ranges, alphabet)
    }
    return _cannot_spell("grammar", tokenizer, sorted(lacking))


def _cannot_spell(name: str, tokenizer: Tokenizer, lacking: list[str]) -> DunnockError:
    return DunnockError(
        f"The vocabulary ({tokenizer.source}) cannot spell any text that the {name} allows: it has "
        f"no token with {listed(map(repr, lacking)) or 'the characters needed'}. Change the "
        f"{name}, or use another model."
    )


def _marks(
    items: list[tuple[Ranges, bool]], lexicon: Lexicon
) -> tuple[tuple[Allowed, ...], Allowed | None, dict[tuple[Ranges, bool], list[int]]]:
    """Tokens that all items treat alike share a mark: llguidance follows one item per token."""
    if not items:
        return (), None, {}
    too_many = DunnockError(f"The grammar is beyond the limit of {MARKS} token items. Use fewer.")
    if len(items) > MARKS:
        raise too_many
    masks = {
        ids: lexicon.mask(n for low, high in ids for n in range(low, high + 1)) for ids, _ in items
    }
    named = np.bitwise_or.reduce(list(masks.values()))
    marks = [lexicon.spelled | named]
    for mask in masks.values():
        marks = [part for each in marks for part in (each & mask, each & ~mask) if part.any()]
        if len(marks) > MARKS:
            raise too_many
    of_item = {
        (ids, is_negated): [
            lexicon.first_mark + index
            for index, mark in enumerate(marks)
            if bool((mark & masks[ids]).any()) != is_negated
        ]
        for ids, is_negated in items
    }
    if not all(of_item.values()):
        raise DunnockError("A negated token item in the grammar leaves no token. Remove it.")
    return tuple(marks), named, of_item


def from_regex(pattern: str, tokenizer: Tokenizer, lexicon: Lexicon) -> Language:
    if len(pattern) > schema.LONGEST_PATTERN:
        raise DunnockError(
            f"The regex has {len(pattern):,} characters, and the limit is "
            f"{schema.LONGEST_PATTERN:,}. Shorten it, or write it as a grammar."
        )
    check_text(pattern)
    if fault := pattern_fault(pattern):
        raise DunnockError(f"The regex {fault}")
    source = f"start: TEXT\nTEXT: /{llguidance.regex_to_lark(pattern, 'dws')}/"
    matcher = _matcher("regex", source, lexicon)
    if lexicon.alphabet == UNICODE:
        return Language("regex", matcher)

    def within(alphabet: Ranges) -> llguidance.LLMatcher:
        return _started(f"{source} & /{lark.character_class(alphabet)}*/", lexicon)

    def is_empty_with(characters: list[str]) -> bool:
        added = [(ord(each), ord(each)) for each in characters]
        return within(grammar.united([*lexicon.alphabet, *added])).is_error()

    if not (narrowed := within(lexicon.alphabet)).is_error():
        return Language("regex", narrowed, keeps_to_alphabet=True)
    if not narrowed.get_error().startswith(_DEAD_END):
        return Language("regex", matcher)
    # For the message: a few characters that would be enough, if there are such.
    lacking = list(dict.fromkeys(string.printable + pattern))[:150] if len(pattern) < 1000 else []
    if is_empty_with(lacking):
        lacking = []
    for character in reversed(lacking):
        if not is_empty_with(fewer := [each for each in lacking if each != character]):
            lacking = fewer
    raise _cannot_spell("regex", tokenizer, lacking)


def from_schema(given: Mapping[str, Any] | str | bool, lexicon: Lexicon) -> Language:
    source = f"start: %json {schema.checked(given)}"
    return Language("JSON schema", _matcher("JSON schema", source, lexicon), is_json=True)


def _started(source: str, lexicon: Lexicon) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(
        lexicon.for_llguidance, _PREAMBLE + source, log_level=0, limits=_LIMITS
    )
    matcher.compute_bitmask()  # some errors show only now
    return matcher


def _matcher(name: str, source: str, lexicon: Lexicon) -> llguidance.LLMatcher:
    if (matcher := _started(source, lexicon)).is_error():
        raise failure(name, matcher)
    return matcher


def failure(name: str, matcher: llguidance.LLMatcher) -> DunnockError:
    """llguidance's error, without its places in a source that the user never saw."""
    error = matcher.get_error()
    if error.startswith(_DEAD_END):
        return DunnockError(f"The {name} matches no text. Remove what contradicts itself.")
    if "coerce_one_of" in error:
        problem = "the options of a oneOf may overlap; use anyOf"
    elif "Current row has" in error:
        problem = f"it is beyond the limit of {_LIMITS.max_items_in_row:,} ways to go on at once"
    elif "Unable to determine" in error:
        problem = "the patterns and lengths of one string are too many to combine"
    elif "lookarounds not supported" in error:
        problem = r"look-around, \b, and ^ or $ away from the ends are not supported"
    elif syntax := re.search(r"^error: (.*)", error, re.MULTILINE):
        problem = syntax[1] if name == "regex" else f"in a pattern, {syntax[1]}"
    else:
        problem = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", error)
        problem = problem.partition("\n")[0][:200]
    return DunnockError(f"The {name} cannot be used: {problem}. Correct or simplify it.")
