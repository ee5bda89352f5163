"""Holding a text to a grammar, a regex or a JSON schema, and token healing."""

from collections.abc import Collection
from typing import TYPE_CHECKING, cast

from dunnock.decoding.constraints.constraint import Constraint
from dunnock.decoding.constraints.healing import Healing
from dunnock.decoding.constraints.lexicon import holds, lexicon
from dunnock.engine import Allowed
from dunnock.options import Options
from dunnock.text import Tokenizer

if TYPE_CHECKING:
    from dunnock.decoding.constraints.matching import Matching

__all__ = ["Allowed", "Constraint", "compiled", "healed"]


def compiled(
    options: Options,
    tokenizer: Tokenizer,
    vocabulary: int,
    stop_tokens: Collection[int],
    bans: Collection[int],
) -> Constraint | None:
    """Take `after(prompt)` of it for each prompt."""
    if options.grammar is None and options.regex is None and options.json_schema is None:
        return None
    from dunnock.decoding.constraints import languages
    from dunnock.decoding.constraints.matching import Matching

    known = lexicon(tokenizer, vocabulary)
    if options.grammar is not None:
        language = languages.from_grammar(options.grammar, tokenizer, known)
    elif options.regex is not None:
        language = languages.from_regex(options.regex, tokenizer, known)
    else:
        assert options.json_schema is not None
        language = languages.from_schema(options.json_schema, known)
    return Matching(language, tokenizer, known, stop_tokens, bans)


def healed(
    prompt: list[int],
    constraint: Constraint | None,
    tokenizer: Tokenizer,
    vocabulary: int,
    avoided: Collection[int] = (),
) -> tuple[list[int], Constraint | None]:
    """The prompt without its last token, and a constraint that has it spelled again.

    The only token stays, as does a special one, and one of `avoided`: the bans and stop tokens.
    """
    known, inner = lexicon(tokenizer, vocabulary), cast("Matching | None", constraint)
    if len(prompt) < 2 or (last := prompt[-1]) >= vocabulary or last in avoided:
        return prompt, constraint
    if not holds(inner.text_tokens if inner else known.spelled, last):
        return prompt, constraint
    rest = prompt[:-1]
    return rest, Healing(rest, known.spellings[last], inner, known, avoided)
